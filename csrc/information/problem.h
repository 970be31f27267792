// One nearest-neighbour estimate for each of many candidates, as plain data.
// stkernels/kernels/information.py has the meanings.
#pragma once

#include <stdint.h>

namespace stkernels {

constexpr int kMaxNeighbours = 256;

struct Information {
  int64_t samples, candidates, conditions, k, theiler;
  int64_t x_stride;        // a multiple of 16; the columns past the candidates are readable
  const float* x;          // [samples, x_stride]
  const float* yz;         // [1 + conditions, samples rounded up to 16]
  const int32_t* times;    // [as many]: each sample's row, before they were sorted
  const int64_t* digamma;  // [samples]: ψ(count + 1) in fixed point, so sums ignore their order
  int64_t* sums;           // [candidates], zeros at first
  // For the CPU and a single condition; otherwise null.
  const float* columns;   // x transposed, [candidates, samples]
  const int32_t* places;  // the inverse of `times`
  void* workspace;
};

}  // namespace stkernels
