// A vector as a row of quads, within which shuffles are cheap on every instruction set.
#pragma once

#include "simd.h"

namespace stkernels::STK_ISA {

typedef float Quad __attribute__((vector_size(16)));
typedef float UnalignedQuad __attribute__((vector_size(16), aligned(4), may_alias));

STK_INLINE Quad load_quad(const float* from) { return *(const UnalignedQuad*)from; }
STK_INLINE void store_quad(float* to, Quad q) { *(UnalignedQuad*)to = q; }
STK_INLINE Quad quad_at(Vec v, int lane) {
  return Quad{v[lane], v[lane + 1], v[lane + 2], v[lane + 3]};
}

// The vector whose quad at each `lane` is quad(lane).
template <class QuadAt>
STK_INLINE Vec join(QuadAt quad) {
#if defined(__AVX512F__)
  const Vec low = _mm512_castps256_ps512(_mm256_set_m128(quad(4), quad(0)));
  return _mm512_insertf32x8(low, _mm256_set_m128(quad(12), quad(8)), 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(quad(4), quad(0));
#else
  return quad(0);
#endif
}

// Each quad of the result picks four of the eight values in the same quads of x and y.
template <int A, int B, int C, int D, class V>
STK_INLINE V shuffle_quads(V x, V y) {
  constexpr int kSize = sizeof(V) / sizeof(float);
#define STK_PICK(i, lane) (lane + i % 4 + i / 4 * kSize)
#define STK_QUAD(lane) STK_PICK(A, lane), STK_PICK(B, lane), STK_PICK(C, lane), STK_PICK(D, lane)
#if defined(__clang__)
#define STK_SHUFFLE(...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define STK_SHUFFLE(...) __builtin_shuffle(x, y, decltype(x < y){__VA_ARGS__})
#endif
  if constexpr (kSize == 4) return STK_SHUFFLE(STK_QUAD(0));
  if constexpr (kSize == 8) return STK_SHUFFLE(STK_QUAD(0), STK_QUAD(4));
  if constexpr (kSize == 16)
    return STK_SHUFFLE(STK_QUAD(0), STK_QUAD(4), STK_QUAD(8), STK_QUAD(12));
#undef STK_PICK
#undef STK_QUAD
#undef STK_SHUFFLE
}

// Transposes each 4 × 4 block.
template <class V>
STK_INLINE void transpose_quads(V (&v)[4]) {
  const V a = shuffle_quads<0, 4, 1, 5>(v[0], v[1]), b = shuffle_quads<0, 4, 1, 5>(v[2], v[3]);
  const V c = shuffle_quads<2, 6, 3, 7>(v[0], v[1]), d = shuffle_quads<2, 6, 3, 7>(v[2], v[3]);
  v[0] = shuffle_quads<0, 1, 4, 5>(a, b), v[1] = shuffle_quads<2, 3, 6, 7>(a, b);
  v[2] = shuffle_quads<0, 1, 4, 5>(c, d), v[3] = shuffle_quads<2, 3, 6, 7>(c, d);
}

STK_INLINE Quad sum_quads(Vec v) {
  Quad sum = quad_at(v, 0);
  STK_UNROLL
  for (int lane = 4; lane < kLanes; lane += 4) sum += quad_at(v, lane);
  return sum;
}

// The sums of four vectors' lanes, for little more than the price of one.
STK_INLINE Quad sum_each(const Vec (&v)[4]) {
  const Vec a = shuffle_quads<0, 4, 1, 5>(v[0], v[1]) + shuffle_quads<2, 6, 3, 7>(v[0], v[1]);
  const Vec b = shuffle_quads<0, 4, 1, 5>(v[2], v[3]) + shuffle_quads<2, 6, 3, 7>(v[2], v[3]);
  return sum_quads(shuffle_quads<0, 1, 4, 5>(a, b) + shuffle_quads<2, 3, 6, 7>(a, b));
}

STK_INLINE float sum_lanes(Vec v) {
  const Quad q = sum_quads(v);
  return (q[0] + q[1]) + (q[2] + q[3]);
}

STK_INLINE float max_lane(Vec v) {
  const auto larger = [](auto a, auto b) STK_LAMBDA { return a > b ? a : b; };
  Quad q = quad_at(v, 0);
  STK_UNROLL
  for (int lane = 4; lane < kLanes; lane += 4) q = larger(quad_at(v, lane), q);
  return larger(larger(q[0], q[1]), larger(q[2], q[3]));
}

STK_INLINE bool has_nan(Vec v) { return __builtin_isnan(sum_lanes(v)); }

}  // namespace stkernels::STK_ISA
