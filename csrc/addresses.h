// How the bindings of both extensions take their tensors.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <vector>

namespace stkernels {

// Hands out a call's addresses in their order. An absent tensor's is 0.
class Addresses {
 public:
  explicit Addresses(const std::vector<int64_t>& all) : all_(all) {}
  template <class... Targets>
  void fill(Targets*&... pointers) {
    ((pointers = reinterpret_cast<Targets*>(all_.at(used_++))), ...);
  }

 private:
  const std::vector<int64_t>& all_;
  size_t used_ = 0;
};

}  // namespace stkernels
