// A deep product with a small result, whose operands both run along the depth. The lanes hold
// depth, so nothing is transposed or padded, and each sum is reduced across its vector at the end.
#pragma once

#include "in_place.h"
#include "quads.h"

namespace stkernels::STK_ISA {

constexpr int kDotDepth = 1024;  // a strip of this much stays in L1

// Adds to out[Rows, Cols].
template <int Rows, int Cols, class Left, class Right>
__attribute__((noinline)) void add_dots(const Left* left, int64_t left_row, const Right* right,
                                        int64_t right_col, int64_t depth, float* out) {
  Vec sums[Rows][Cols];
  STK_EACH(i, Rows * Cols) sums[i / Cols][i % Cols] = Vec{};
  for_each_vector(depth, [&](int64_t k, int lanes) STK_LAMBDA {
    Vec cols[Cols];
    STK_EACH(c, Cols) cols[c] = load(right + c * right_col + k, lanes);
    STK_EACH(r, Rows) {
      const Vec row = in_register(load(left + r * left_row + k, lanes));
      STK_EACH(c, Cols) sums[r][c] += row * cols[c];
    }
  });
  STK_EACH(r, Rows) {
    Vec row[4] = {};
    STK_EACH(c, Cols) row[c] = sums[r][c];
    store_quad(out + r * kSumStride, load_quad(out + r * kSumStride) + sum_each(row));
  }
}

template <int Rows = kTileRows, int Cols = kTileVectors, class... Arguments>
STK_INLINE void add_some_dots(int rows, int cols, Arguments... arguments) {
  if constexpr (Rows > 1 && Cols == kTileVectors)
    if (rows < Rows) return add_some_dots<Rows - 1, Cols>(rows, cols, arguments...);
  if constexpr (Cols > 1)
    if (cols < Cols) return add_some_dots<Rows, Cols - 1>(rows, cols, arguments...);
  add_dots<Rows, Cols>(arguments...);
}

template <class Left, class Right>
bool sum_dots(const Contraction& problem, int64_t group, const Run& rows, Range cols, float* sums) {
  const Term& term = problem.terms[0];
  for (int r = 0; r < rows.size; ++r)
    for (int c = 0; c < cols.size() + 4; c += kLanes) store(sums + r * kSumStride + c, Vec{});
  for (Run depth = {}; depth.outer < term.depth.outer; ++depth.outer)
    for (depth.start = 0; depth.start < term.depth.inner; depth.start += kDotDepth) {
      const Left* const left = address<Left>(term.left, group, rows, depth);
      for (int64_t c = cols.begin; c < cols.end; c += kTileVectors)
        add_some_dots(rows.size, int(cols.end - c), left, term.left.rows.inner,
                      address<Right>(term.right, group, depth, {0, c, 0}), term.right.cols.inner,
                      min(kDotDepth, term.depth.inner - depth.start), sums + (c - cols.begin));
    }
  return true;
}

inline bool is_dots(const Contraction& problem) {
  const Term& term = problem.terms[0];
  const int64_t rows = total(problem.rows), cols = problem.cols.inner;
  return problem.term_count == 1 && problem.cols.outer == 1 && term.left.cols.inner == 1 &&
         term.right.rows.inner == 1 && term.depth.inner >= 8 * kLanes &&
         (min(rows, cols) <= 12 || max(rows, cols) <= (problem.bf16 ? 48 : 128));
}

}  // namespace stkernels::STK_ISA
