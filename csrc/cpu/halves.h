// bf16 in memory, read and written as floats. Only the build that can multiply it has these.
#pragma once

#include "quads.h"

namespace stkernels::STK_ISA {

enum class Half : uint16_t {};

STK_INLINE float widened(float x) { return x; }
STK_INLINE Vec splat(Vec x) { return x; }

#if defined(STK_BF16) && defined(__AVX512F__)
STK_INLINE Vec widened(__m256i halves) {
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(~0, halves) << 16);
}
STK_INLINE Vec splat(Half x) { return (Vec)((Bits)_mm512_set1_epi16(short(x)) << 16); }
STK_INLINE float widened(Half x) { return splat(x)[0]; }
STK_INLINE Vec load(const Half* from) { return widened(_mm256_loadu_si256((const __m256i*)from)); }
STK_INLINE Vec load_masked(const Half* from, __mmask16 mask) {
  return widened(_mm256_maskz_loadu_epi16(mask, from));
}
STK_INLINE Vec load(const Half* from, int count) {
  return count == kLanes ? load(from) : load_masked(from, lanes_mask(count));
}
STK_INLINE Quad load_quad(const Half* from) {
  return (Quad)_mm_unpacklo_epi16(__m128i{}, _mm_loadl_epi64((const __m128i*)from));
}

// Rounds to the nearest. In assembly, for the reason in pairs.h.
STK_INLINE void store(Half* to, Vec v, int count = kLanes) {
  __m256i halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(v));
  if (count == kLanes) return _mm256_storeu_si256((__m256i*)to, halves);
  _mm256_mask_storeu_epi16(to, lanes_mask(count), halves);
}

// Calls body(a Half or a float), whose type is what matters.
template <class Body>
STK_INLINE void with_type(bool half, Body body) {
  half ? body(Half{}) : body(0.0f);
}
#else
template <class Body>
STK_INLINE void with_type(bool, Body body) {
  body(0.0f);
}
#endif

}  // namespace stkernels::STK_ISA
