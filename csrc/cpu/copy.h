// A copy, a fill or a sum in place, between tensors of any strides.
#pragma once

#include "pack.h"
#include "parallel.h"

namespace stkernels::STK_ISA {

// The last two axes of a Copy.
template <class To, class From>
STK_INLINE void copy_block(const Copy& problem, To* to, const From* from, int64_t rows,
                           int64_t cols) {
  const CopyAxis row = problem.axes[kCopyAxes - 2], col = problem.axes[kCopyAxes - 1];
  const float scale = problem.scale;
  const bool adds = problem.accumulate;
  if constexpr (sizeof(To) == sizeof(float))
    if (from && !adds && col.to == 1 && col.from > 1)
      return pack(to, row.to, from, row.from, col.from, rows, cols);
  const bool is_adjacent = col.to == 1 && (!from || col.from == 1);
  for (int64_t r = 0; r < rows; ++r) {
    const auto move = [&](int64_t c, int lanes) STK_LAMBDA {
      To* const out = to + r * row.to + c * col.to;
      const Vec x = from ? load(from + r * row.from + c * col.from, lanes) : splat(scale);
      store(out, adds ? load(out, lanes) + scale * x : x, lanes);
    };
    if (is_adjacent && from && row.from > cols)
      __builtin_prefetch(from + r * row.from + cols + 64, 0, 2);
    if (is_adjacent)
      for_each_vector(cols, move);
    else
      for (int64_t c = 0; c < cols; ++c) move(c, 1);
  }
}

template <class To, class From>
void copy_as(const Copy& problem, int threads) {
  constexpr int64_t kRows = 16, kCols = 1024, kWorthThreads = 1 << 16;
  const CopyAxis plane = problem.axes[kCopyAxes - 3];
  const CopyAxis row = problem.axes[kCopyAxes - 2], col = problem.axes[kCopyAxes - 1];
  // Short rows share their cache lines with those of the next planes.
  const int64_t planes = max(1, 512 / col.size), row_blocks = ceil_div(row.size, kRows);
  const int64_t plane_blocks = ceil_div(plane.size, planes);
  int64_t cubes = 1;
  for (int a = 0; a < kCopyAxes - 3; ++a) cubes *= problem.axes[a].size;
  if (cubes * plane.size * row.size * col.size < kWorthThreads) threads = 1;
  parallel_ranges(cubes * plane_blocks * row_blocks, threads, [&](Range tasks) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t r = task % row_blocks * kRows,
                    first = task / row_blocks % plane_blocks * planes;
      int64_t to = r * row.to, from = r * row.from, cube = task / row_blocks / plane_blocks;
      for (int a = kCopyAxes - 4; cube; cube /= problem.axes[a--].size) {
        const CopyAxis axis = problem.axes[a];
        to += cube % axis.size * axis.to, from += cube % axis.size * axis.from;
      }
      for (int64_t p = first; p < min(first + planes, plane.size); ++p)
        for (int64_t c = 0; c < col.size; c += kCols)
          copy_block(
              problem, (To*)problem.to + to + p * plane.to + c * col.to,
              problem.from ? (From*)problem.from + from + p * plane.from + c * col.from : nullptr,
              min(kRows, row.size - r), min(kCols, col.size - c));
    }
  });
}

inline void copy(const Copy& problem, int threads) {
  with_type(problem.to_half, [&](auto to) {
    with_type(problem.from_half,
              [&](auto from) { copy_as<decltype(to), decltype(from)>(problem, threads); });
  });
}

}  // namespace stkernels::STK_ISA
