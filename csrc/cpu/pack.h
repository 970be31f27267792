// Copies a small block with any strides into rows that the matrix tile can read.
#pragma once

#include "halves.h"

namespace stkernels::STK_ISA {

// Transposes as many columns of 4 floats as V has lanes, and stores the rows from `First` on.
template <class V, int First, class From>
STK_INLINE void transpose_columns(float* to, int64_t to_stride, const From* from, int64_t stride) {
  V block[4];
  STK_EACH(i, 4) {
    if constexpr (sizeof(V) == sizeof(Quad))
      block[i] = load_quad(from + i * stride);
    else
      block[i] = join([&](int lane) STK_LAMBDA { return load_quad(from + (lane + i) * stride); });
  }
  transpose_quads(block);
  STK_UNROLL
  for (int i = First; i < 4; ++i) __builtin_memcpy(to + i * to_stride, &block[i], sizeof(V));
}

// The last piece of either axis overlaps the one before it, which spares a scalar edge.
template <class V, class From>
__attribute__((noinline)) void transpose(float* to, int64_t to_stride, const From* from,
                                         int64_t stride, int64_t rows, int64_t cols) {
  constexpr int kWidth = sizeof(V) / sizeof(float);
  for (int64_t next = 0; next < cols; next += kWidth) {
    const int64_t c = min(next, cols - kWidth), last = rows - 4;
    const From* source = from + c * stride;
    for (int64_t r = 0; r <= last; r += 4)
      transpose_columns<V, 0>(to + r * to_stride + c, to_stride, source + r, stride);
    float* const edge = to + last * to_stride + c;
    if (rows % 4 == 3)
      transpose_columns<V, 1>(edge, to_stride, source + last, stride);
    else if (rows % 4)
      transpose_columns<V, 2>(edge, to_stride, source + last, stride);
  }
}

// to[r, c] = from[r * row_stride + c * col_stride]. May write zeros up to the next whole vector.
template <class From>
STK_INLINE void pack(float* to, int64_t to_stride, const From* from, int64_t row_stride,
                     int64_t col_stride, int64_t rows, int64_t cols) {
  if (col_stride == 1) {
    for (int64_t r = 0; r < rows; ++r)
      for_each_vector(cols, [&](int64_t c, int lanes) __attribute__((always_inline)) {
        store(to + r * to_stride + c, load(from + r * row_stride + c, lanes));
      });
  } else if (row_stride == 1 && rows >= 4 && cols >= 4) {
    (cols >= kLanes ? transpose<Vec, From> : transpose<Quad, From>)(to, to_stride, from, col_stride,
                                                                    rows, cols);
  } else {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < cols; ++c)
        to[r * to_stride + c] = widened(from[r * row_stride + c * col_stride]);
  }
}

}  // namespace stkernels::STK_ISA
