// Builds an Information from Python, for both extensions. Its caller vouches for the addresses.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "problem.h"

namespace stkernels {

inline void bind_information(pybind11::module_& module) {
  const auto build = [](std::array<int64_t, 6> s, std::array<uintptr_t, 7> a) {
    return Information{s[0],
                       s[1],
                       s[2],
                       s[3],
                       s[4],
                       s[5],
                       (const float*)a[0],
                       (const float*)a[1],
                       (const int32_t*)a[2],
                       (const int64_t*)a[3],
                       (int64_t*)a[4],
                       (const float*)a[5],
                       (const int32_t*)a[6],
                       nullptr};
  };
  pybind11::class_<Information>(module, "Information", pybind11::module_local())
      .def(pybind11::init(build));
}

}  // namespace stkernels
