// Builds an Attention from Python, for both extensions. Its caller vouches for the addresses.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "../addresses.h"
#include "problem.h"

namespace stkernels {

// The order of `Attention.tensors` in stkernels/kernels/attention.py, and then the workspace.
inline void fill_attention(Attention& problem, Addresses addresses) {
  addresses.fill(problem.mask, problem.senders.spans, problem.senders.neighbours,
                 problem.receivers.spans, problem.receivers.neighbours, problem.seed);
  for (Field& field : problem.fields) addresses.fill(field.data);
  addresses.fill(problem.workspace);
}

inline void bind_attention(pybind11::module_& module) {
  const auto build = [](std::array<int64_t, 5> sizes, bool backward,
                        std::array<std::array<int64_t, 3>, kFields> strides, float slope,
                        uint32_t drop_below, float keep_scale) {
    Attention problem = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], backward};
    problem.slope = slope, problem.drop_below = drop_below, problem.keep_scale = keep_scale;
    for (int i = 0; i < kFields; ++i)
      problem.fields[i] = {nullptr, strides[i][0], strides[i][1], strides[i][2]};
    return problem;
  };
  pybind11::class_<Attention>(module, "Attention", pybind11::module_local())
      .def(pybind11::init(build));
}

}  // namespace stkernels
