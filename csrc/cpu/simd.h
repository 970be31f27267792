// The one vector type and the one exp. STK_ISA names the namespace of this build.
#pragma once

#include "../shared.h"
#include "interface.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define STK_INLINE inline __attribute__((always_inline))

namespace stkernels::STK_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Mask __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

STK_INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
STK_INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
STK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Subtracting 0 is exact for every value, so this compiles to a bare broadcast.
STK_INLINE Vec splat(float x) { return x - Vec{}; }
STK_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
STK_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// Or GCC would load it again for each multiply-add.
STK_INLINE Vec in_register(Vec v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#endif
  return v;
}

// A mask of the first `count` lanes.
STK_INLINE auto first_lanes(int count) {
  static constexpr float index[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(index) < splat(count);
}

STK_INLINE Bits lane_numbers() {
  Bits numbers = {};
  STK_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Bit i in lane i.
STK_INLINE Bits lane_bits() { return (Bits{} + 1) << lane_numbers(); }

// Bit i is set if lane i is.
STK_INLINE unsigned lane_flags(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)mask);
#elif defined(__x86_64__)
  return _mm_movemask_ps((Vec)mask);
#else
  const Bits bits = (Bits)mask & lane_bits();
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Touches only the first `count` lanes. The others read as 0.
STK_INLINE Vec load(const float* from, int count) {
  if (count == kLanes) return load(from);
  if (__builtin_constant_p(count) && count == 1) return Vec{*from};
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
  Vec v = {};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
#endif
}

// The same without a branch, for a loop that makes its mask once.
#if defined(__AVX512F__)
STK_INLINE __mmask16 lanes_mask(int count) { return (1u << count) - 1; }
STK_INLINE Vec load_masked(const float* from, __mmask16 mask) {
  return _mm512_maskz_loadu_ps(mask, from);
}
#elif defined(__AVX2__)
STK_INLINE __m256i lanes_mask(int count) { return (__m256i)first_lanes(count); }
STK_INLINE Vec load_masked(const float* from, __m256i mask) {
  return _mm256_maskload_ps(from, mask);
}
#else
STK_INLINE int lanes_mask(int count) { return count; }
STK_INLINE Vec load_masked(const float* from, int count) { return load(from, count); }
#endif

STK_INLINE void store(float* to, Vec v, int count) {
  if (count == kLanes) return store(to, v);
  if (__builtin_constant_p(count) && count == 1) return void(*to = v[0]);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, (__m256i)first_lanes(count), v);
#else
  for (int i = 0; i < count; ++i) to[i] = v[i];
#endif
}

// Calls body(offset, lanes) over `count` floats. In the main loop `lanes` is a constant.
template <class Body>
STK_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) body(offset, kLanes);
  if (offset < count) body(offset, int(count - offset));
}

// Calls body(offset, lanes, its vectors) over a row. Several at a time hide each other's latency.
template <class Body>
STK_INLINE void for_each_bunch(const float* row, int64_t count, Body body) {
  constexpr int kBunch = kRegisters / 8;
  int64_t start = 0;
  for (; start + kBunch * kLanes <= count; start += kBunch * kLanes) {
    Vec bunch[kBunch];
    STK_UNROLL
    for (int i = 0; i < kBunch; ++i) bunch[i] = load(row + start + i * kLanes);
    body(start, kLanes, bunch);
  }
  for_each_vector(count - start, [&](int64_t j, int lanes) STK_LAMBDA {
    Vec one[1] = {load(row + start + j, lanes)};
    body(start + j, lanes, one);
  });
}

// `count` bytes, one in each lane.
STK_INLINE Bits load_bytes(const uint8_t* from, int count) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu8_epi32(~0, _mm_maskz_loadu_epi8((1u << count) - 1, from));
#elif defined(__AVX2__)
  if (count == kLanes) return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i*)from));
#endif
  Bits bytes = {};
  for (int i = 0; i < count; ++i) bytes[i] = from[i];
  return bytes;
}

// Always fused or never, where the compiler would be free to fuse either product of a sum.
STK_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Both keep a NaN in `x`. GCC would make a comparison and a blend of the plain form.
#if defined(__AVX512F__)
STK_INLINE Vec at_least(Vec x, Vec low) { return _mm512_maskz_max_ps(~0, low, x); }
STK_INLINE Vec at_most(Vec x, Vec high) { return _mm512_maskz_min_ps(~0, high, x); }
#elif defined(__AVX2__)
STK_INLINE Vec at_least(Vec x, Vec low) { return _mm256_max_ps(low, x); }
STK_INLINE Vec at_most(Vec x, Vec high) { return _mm256_min_ps(high, x); }
#else
STK_INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
STK_INLINE Vec at_most(Vec x, Vec high) { return high < x ? high : x; }
#endif

// The functions below work on N vectors in place, a stage at a time. Each is one long chain of
// dependent instructions, and the processor does not look far enough ahead to overlap several.
#define STK_EACH(i, count) \
  STK_UNROLL               \
  for (int i = 0; i < count; ++i)

// eˣ = power · (1 + fraction), for x ≤ 88; the fraction replaces x. Kept apart, they also give
// eˣ − 1 without cancellation. Below −88 the power is exactly 0.
template <int N>
STK_INLINE void exponential(Vec (&x)[N], Vec (&power)[N]) {
  // Adding 1.5 · 2²³ rounds to an integer n, and leaves n + 127 in the low bits.
  const float shift = 12582912.0f + 127.0f;
  Vec n[N], series[N];
  STK_EACH(i, N) x[i] = at_least(x[i], splat(-88.0f));
  STK_EACH(i, N) power[i] = x[i] * 1.44269504f + shift;
  STK_EACH(i, N) n[i] = power[i] - shift, power[i] = (Vec)((Bits)power[i] << 23);
  // ln 2 in two parts, which leaves |x| ≤ 0.35.
  STK_EACH(i, N) x[i] -= n[i] * 0.693359375f;
  STK_EACH(i, N) x[i] += n[i] * 2.12194440e-4f;
  // Taylor's series to x⁷, in pairs to shorten the chain. It leaves out under 1e-8.
  STK_EACH(i, N) {
    const Vec r = x[i], r2 = n[i] = r * r;
    series[i] = (r * (1.0f / 5040) + 1.0f / 720) * r2 + (r * (1.0f / 120) + 1.0f / 24);
  }
  STK_EACH(i, N) series[i] = series[i] * n[i] + (x[i] * (1.0f / 6) + 0.5f);
  STK_EACH(i, N) x[i] += series[i] * n[i];
}

template <int N>
STK_INLINE void sigmoid(Vec (&x)[N]) {
  Vec power[N];
  STK_EACH(i, N) x[i] = at_most(-x[i], splat(88.0f));
  exponential(x, power);
  STK_EACH(i, N) x[i] = 1.0f / (power[i] * x[i] + (power[i] + 1.0f));
}

template <int N>
STK_INLINE void tanh(Vec (&x)[N]) {
  Vec power[N];
  STK_EACH(i, N) x[i] = at_most(x[i] + x[i], splat(40.0f));
  exponential(x, power);
  STK_EACH(i, N) x[i] = power[i] * x[i] + (power[i] - 1.0f);
  STK_EACH(i, N) x[i] /= x[i] + 2.0f;
}

template <int N>
STK_INLINE void exp(Vec (&x)[N]) {
  Vec power[N];
  exponential(x, power);
  STK_EACH(i, N) x[i] = power[i] * x[i] + power[i];
}

STK_INLINE Vec exp(Vec x) {
  Vec one[1] = {x};
  return exp(one), one[0];
}

STK_INLINE Vec sigmoid(Vec x) {
  Vec one[1] = {x};
  return sigmoid(one), one[0];
}

STK_INLINE Vec tanh(Vec x) {
  Vec one[1] = {x};
  return tanh(one), one[0];
}

}  // namespace stkernels::STK_ISA
