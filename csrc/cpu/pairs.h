// bf16 products. Two steps of depth share one float's room, so the matrix tile and its operands
// keep their shapes at half the depth, and only the multiply-add differs. Sums stay float32.
#pragma once

#include "halves.h"

namespace stkernels::STK_ISA {

#if defined(STK_BF16) && defined(__AVX512F__)
// In assembly, so that this build also serves the processors that lack these instructions.
constexpr bool kHasPairs = true;

STK_INLINE Vec add_pair_products(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Each pair holds two neighbours of the 32 floats.
STK_INLINE Vec pair_neighbours(Vec low, Vec high) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(low) : "v"(high));
  return low;
}

// Each pair holds one lane of both.
STK_INLINE Vec pair_lanes(Vec first, Vec second) {
  Vec pairs = pair_neighbours(first, second);
  asm("vpermw %0, %1, %0" : "+v"(pairs) : "v"(lane_numbers() | (lane_numbers() + 16) << 16));
  return pairs;
}
#else
constexpr bool kHasPairs = false;

STK_INLINE Vec add_pair_products(Vec, Vec, Vec) { __builtin_trap(); }
STK_INLINE Vec pair_neighbours(Vec, Vec) { __builtin_trap(); }
STK_INLINE Vec pair_lanes(Vec, Vec) { __builtin_trap(); }
#endif

STK_INLINE int64_t pairs_in(int64_t depth) { return (depth + 1) / 2; }

// A row that runs along the depth. `to` may be `from`, and is written in whole vectors.
template <class From>
STK_INLINE void pair_along(float* to, const From* from, int64_t depth) {
  int64_t k = 0;
  for (; k + 2 * kLanes <= depth; k += 2 * kLanes)
    store(to + k / 2, pair_neighbours(load(from + k), load(from + k + kLanes)));
  if (const int left = int(depth - k)) {
    const Vec high = left > kLanes ? load(from + k + kLanes, left - kLanes) : Vec{};
    store(to + k / 2, pair_neighbours(load(from + k, int(min(left, kLanes))), high));
  }
}

// Two steps of depth, of which the last of an odd number is null. Likewise for `to`.
template <class From>
STK_INLINE void pair_across(float* to, const From* first, const From* second, int64_t cols) {
  for_each_vector(cols, [&](int64_t c, int lanes) STK_LAMBDA {
    const Vec a = load(first + c, lanes), b = second ? load(second + c, lanes) : Vec{};
    store(to + c, sizeof(From) == 2 ? (Vec)((Bits)a >> 16 | (Bits)b) : pair_lanes(a, b));
  });
}

// A matrix whose rows are the steps of depth.
template <class From>
STK_INLINE void pair_rows(float* to, int64_t to_stride, const From* from, int64_t stride,
                          int64_t depth, int64_t cols) {
  for (int64_t k = 0; k < depth; k += 2, to += to_stride, from += 2 * stride)
    pair_across(to, from, k + 1 < depth ? from + stride : nullptr, cols);
}

}  // namespace stkernels::STK_ISA
