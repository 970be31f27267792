// A contraction whose tile reads the operands where they lie, a strip of rows at a time.
#pragma once

#include "blocking.h"
#include "epilogues.h"

namespace stkernels::STK_ISA {

// Works out some columns of a strip. Returns whether it left them in `sums` for the epilogue.
using SumStrip = bool(const Contraction&, int64_t group, const Run& rows, Range cols, float* sums);

// Rows that lie far apart are too many streams for the hardware to foresee.
STK_INLINE void prefetch_rows(const Operand& operand, int64_t group, const Run& rows,
                              int64_t width) {
  const int64_t size = operand.half ? 2 : 4;
  const char* row =
      (char*)operand.data + size * (group * operand.group + rows.offset(operand.rows));
  for (int r = 0; r < rows.size; ++r, row += size * operand.rows.inner)
    for (int64_t byte = 0; byte < size * width; byte += 64) __builtin_prefetch(row + byte, 0, 2);
}

inline void contract_in_place(const Contraction& problem, int threads, SumStrip sum) {
  const Strips strips(problem.rows);
  const int64_t cols = total(problem.cols), count = strips.count();
  // Where a row's groups are neighbours in memory, a strip goes through several of them at once.
  const Operand &out = problem.operands[0], &left = problem.terms[0].left;
  const Operand& right = problem.terms[0].right;
  const Operand turned = transposed(left);
  const bool spread_out = is_spread(out), spread_left = is_spread(left);
  const int64_t depth = problem.terms[0].depth.inner, share = ceil_div(depth, count);
  const int64_t most = (1 << 15) / max(total_depth(problem) * cols, 1);  // whose right stays in L2
  const int64_t together = count > 1 && (spread_out || spread_left)
                               ? max(1, min(min(most, 32), problem.groups / (4 * threads)))
                               : 1;
  const int64_t wholes = ceil_div(problem.groups, together) * count;
  // The columns are cut to give every thread work, and to keep a wide right operand in L2.
  const int64_t blocks = ceil_div(cols, kBlockCols), floats = total_depth(problem) * cols;
  const int64_t parts =
      min(blocks, max(ceil_div(threads, wholes), floats > 1 << 18 ? floats >> 16 : 1));

  parallel_ranges(parts * wholes, threads, [&](Range tasks) {
    alignas(64) float sums[kTileRows * kSumStride];
    int64_t part = tasks.begin / wholes, first = tasks.begin % wholes / count * together;
    Range own = part_of(blocks, part, parts);
    Run rows = strips.at(tasks.begin % count), next = rows;
    for (int64_t task = tasks.begin; task < tasks.end; ++task, strips.advance(rows)) {
      strips.advance(next);
      const int64_t skip = next.outer || next.start ? 0 : together;
      const bool is_deep = is_spread(right) || is_spread(turned);
      const int64_t start = is_deep ? task % count * share : 0;
      const Run steps = {0, start, int(min(share, depth - start))};
      for (int64_t group = first; group < min(first + together, problem.groups); ++group) {
        if (group + skip < problem.groups) {
          if (spread_out) prefetch_rows(out, group + skip, next, problem.cols.inner);
          if (spread_left) prefetch_rows(left, group + skip, next, depth);
        }
        if (is_deep && group + 2 < problem.groups) {
          if (is_spread(right)) prefetch_rows(right, group + 2, steps, problem.cols.inner);
          if (is_spread(turned)) prefetch_rows(turned, group + 2, steps, problem.rows.inner);
        }
        for (int64_t block = own.begin; block < own.end; ++block) {
          const Range range = {block * kBlockCols, min((block + 1) * kBlockCols, cols)};
          if (sum(problem, group, rows, range, sums)) finish(problem, group, rows, range, sums);
        }
      }
      if ((first += skip) >= problem.groups) first = 0, own = part_of(blocks, ++part, parts);
    }
  });
}

}  // namespace stkernels::STK_ISA
