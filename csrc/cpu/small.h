// Matrices so small, shallow or short, that packing them would take longer than multiplying them.
#pragma once

#include "in_place.h"

namespace stkernels::STK_ISA {

// Without `out`, the sums go straight from their registers to the result.
template <class Left, class Right, int Rows, int Vectors>
__attribute__((noinline)) void sum_in_place(const Contraction& problem, int64_t group,
                                            const Run& rows, const Run& cols, float* out) {
  Vec sums[Rows][Vectors];
  STK_EACH(i, Rows * Vectors) sums[i / Vectors][i % Vectors] = Vec{};
  const int last = cols.size - (Vectors - 1) * kLanes;
  const auto last_lanes = lanes_mask(last);
  for (int t = 0; t < problem.term_count; ++t) {
    const Term& term = problem.terms[t];
    const int64_t left_row = term.left.rows.inner, left_step = term.left.cols.inner;
    const int64_t right_step = term.right.rows.inner;
    for (int64_t outer = 0; outer < term.depth.outer; ++outer) {
      const Left* left = address<Left>(term.left, group, rows, {outer, 0, 0});
      const Right* right = address<Right>(term.right, group, {outer, 0, 0}, cols);
      // A few rows only wait for memory, which is fastest in order. So the panels, which go down
      // the columns, between them fetch the next group's matrix from end to end.
      [[maybe_unused]] const Right* ahead =
          right + term.right.group + cols.start * (term.depth.inner - 1);
      [[maybe_unused]] const int width = cols.size;
      _Pragma("GCC unroll 1") for (int64_t steps = term.depth.inner; steps > 0; --steps) {
        if constexpr (Rows <= 4) {
          constexpr int kLine = 64 / sizeof(Right);
          STK_EACH(i, (Vectors * kLanes + kLine - 1) / kLine)
          __builtin_prefetch(ahead + i * kLine, 0, 2);
          ahead += width;
        }
        Vec row[Vectors];
        STK_EACH(v, Vectors - 1) row[v] = load(right + v * kLanes);
        row[Vectors - 1] = load_masked(right + (Vectors - 1) * kLanes, last_lanes);
        add_outer_product<false>(sums, left, left_row, row);
        left += left_step, right += right_step;
      }
    }
  }
  if (out) return store_sums(sums, out, kSumStride, false);
  if (problem.addend.data) {
    const float* const addend = address(problem.addend, group, rows, cols);
    const int64_t stride = problem.addend.rows.inner;
    STK_EACH(r, Rows) STK_EACH(v, Vectors) {
      const float* const from = addend + r * stride + v * kLanes;
      sums[r][v] += v < Vectors - 1 ? load(from) : load_masked(from, last_lanes);
    }
  }
  with_type(problem.operands[0].half, [&](auto type) STK_LAMBDA {
    auto* const to = address<decltype(type)>(problem.operands[0], group, rows, cols);
    const int64_t stride = problem.operands[0].rows.inner;
    STK_EACH(r, Rows) STK_EACH(v, Vectors - 1) store(to + r * stride + v * kLanes, sums[r][v]);
    STK_EACH(r, Rows) store(to + r * stride + (Vectors - 1) * kLanes, sums[r][Vectors - 1], last);
  });
}

template <class Left, class Right, int Rows = kTileRows, int Vectors = kTileVectors>
STK_INLINE void sum_small(const Contraction& problem, int64_t group, const Run& rows,
                          const Run& cols, float* out) {
  if constexpr (Rows > 1 && Vectors == kTileVectors)
    if (rows.size < Rows)
      return sum_small<Left, Right, Rows - 1, Vectors>(problem, group, rows, cols, out);
  if constexpr (Vectors > 1)
    if (cols.size <= (Vectors - 1) * kLanes)
      return sum_small<Left, Right, Rows, Vectors - 1>(problem, group, rows, cols, out);
  sum_in_place<Left, Right, Rows, Vectors>(problem, group, rows, cols, out);
}

template <class Left, class Right>
bool sum_outer_products(const Contraction& problem, int64_t group, const Run& rows, Range range,
                        float* sums) {
  // A panel can span several runs where only the results lie apart.
  bool spans = problem.cols.outer > 1;
  for (int t = 0; spans && t < problem.term_count; ++t)
    spans = is_even(problem.cols, problem.terms[t].right.cols);
  const bool stores = !spans && problem.epilogue == Epilogue::store && problem.scale == 1 &&
                      problem.addend_scale == 1;
  const Axis sizes = spans ? Axis{1, range.end} : problem.cols;
  for_each_run(sizes, range, [&](const Run& run, int place) STK_LAMBDA {
    Run cols = {run.outer, run.start, 0};
    for (int done = 0; done < run.size; done += cols.size, cols.start += cols.size) {
      float* const out = stores ? nullptr : sums + place + done;
      // One or two rows leave registers for twice the columns, and need them to hide latency.
      if (rows.size <= 2 && run.size - done > 2 * kPanelCols - kLanes) {
        cols.size = int(min(run.size - done, 2 * kPanelCols));
        (rows.size == 1
             ? sum_in_place<Left, Right, 1, 2 * kTileVectors>
             : sum_in_place<Left, Right, 2, 2 * kTileVectors>)(problem, group, rows, cols, out);
      } else {
        cols.size = panel_width(run.size - done);
        sum_small<Left, Right>(problem, group, rows, cols, out);
      }
    }
  });
  return !stores;
}

inline bool is_small(const Contraction& problem) {
  for (int t = 0; t < problem.term_count; ++t)
    if (problem.terms[t].right.cols.inner != 1) return false;
  const int64_t rows = total(problem.rows), depth = total_depth(problem);
  const int64_t right = depth * total(problem.cols);
  // A shallow product is bound by its stores, which here run along whole rows. bf16 products
  // need packed pairs, and are worth them from a dozen rows.
  return depth <= kFloatDepth &&
         (rows <= 4 || depth <= 12 || right <= (problem.bf16 && rows >= 12 ? 1024 : 4096));
}

}  // namespace stkernels::STK_ISA
