// Calls of kernels, apart from their addresses, and lists of them that run without Python.
// Only the bindings include this, so it may use the standard library.
#pragma once

#include <stdint.h>

#include <functional>
#include <tuple>
#include <vector>

#include "../addresses.h"

namespace stkernels {

struct Call {
  std::function<void(Addresses, int threads)> kernel;
  void run(const std::vector<int64_t>& addresses, int threads) const {
    kernel(Addresses(addresses), threads);
  }
};

struct Program {
  // An address is that of a buffer, plus an offset, plus a move for each round of its loop.
  using Place = std::tuple<size_t, int64_t, int64_t>;
  using Step = std::tuple<Call, std::vector<Place>>;
  using Loop = std::tuple<int64_t, std::vector<Step>>;  // rounds
  std::vector<Loop> loops;

  void run(const std::vector<int64_t>& buffers, int threads) const {
    std::vector<int64_t> addresses;
    for (const auto& [rounds, steps] : loops)
      for (int64_t round = 0; round < rounds; ++round)
        for (const auto& [call, places] : steps) {
          addresses.clear();
          for (const auto& [buffer, offset, move] : places)
            addresses.push_back(buffers.at(buffer) + offset + round * move);
          call.run(addresses, threads);
        }
  }
};

}  // namespace stkernels
