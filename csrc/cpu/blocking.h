// Cuts a contraction into tasks, blocks and strips.
//   task:  one group, some rows and at most kBlockCols columns, over the whole depth
//   block: a task's share of at most kMaxDepth of the depth
//   strip: at most kTileRows rows of a block
// The depth is cut by shape alone, so a sum has the same bits on any number of threads.
#pragma once

#include "runs.h"

namespace stkernels::STK_ISA {

constexpr int kBlockStrips = 80;

// A run of the depth, with the operands' offsets at its start in the block's group.
struct DepthRun {
  const Term* term;
  int64_t left, right;
  int size;
};

struct Block {
  int64_t group;
  bool first, last;  // of its task
  Range cols;        // through both axes, so that a panel may hold several short runs
  int depth, strip_count, depth_run_count;
  Run strips[kBlockStrips];
  DepthRun depth_runs[kMaxDepth];
};

STK_INLINE int64_t total_depth(const Contraction& problem) {
  int64_t depth = 0;
  for (int t = 0; t < problem.term_count; ++t) depth += total(problem.terms[t].depth);
  return depth;
}

// Whether moving data between two cores would cost what the second saves. In cycles, roughly.
inline bool is_brief(const Contraction& problem) {
  const double tiles = double(problem.groups) * Strips(problem.rows).count() *
                       ceil_div(total(problem.cols), kPanelCols);
  return tiles * (10 * total_depth(problem) + 300) < 80000;
}

class Blocking {
 public:
  // With few rows, or little depth, making pairs of floats costs more than it saves.
  const bool pairs;

  Blocking(const Contraction& problem, int threads)
      : pairs(kHasPairs && problem.bf16 &&
              (problem.terms[0].right.half ||
               (total(problem.rows) >= 12 && total_depth(problem) >= 16))),
        problem_(problem),
        strips_(problem.rows),
        depth_(total_depth(problem)),
        cols_(total(problem.cols)),
        depth_blocks_(max(1, ceil_div(depth_, pairs ? kMaxDepth : kFloatDepth))),
        row_blocks_(ceil_div(strips_.count(), kBlockStrips)),
        col_blocks_(ceil_div(cols_, kBlockCols)) {
    // With few tasks, cut the longer side further until the threads get equal shares.
    while (tasks() % threads != 0 && tasks() < 8 * threads) {
      const bool tall = total(problem.rows) * col_blocks_ > cols_ * row_blocks_;
      if (!tall && col_blocks_ < ceil_div(cols_, kPanelCols))
        ++col_blocks_;
      else if (row_blocks_ < strips_.count())
        ++row_blocks_;
      else
        break;
    }
  }

  int64_t tasks() const { return problem_.groups * row_blocks_ * col_blocks_; }
  int64_t blocks_per_task() const { return depth_blocks_; }

  void describe(int64_t index, Block& block) const {
    const int64_t task = index / depth_blocks_, depth_block = index % depth_blocks_;
    block.group = task / (row_blocks_ * col_blocks_);
    block.first = depth_block == 0;
    block.last = depth_block == depth_blocks_ - 1;
    const Range strips = part_of(strips_.count(), task % row_blocks_, row_blocks_);
    block.strip_count = int(strips.size());
    Run strip = strips_.at(strips.begin);
    for (int i = 0; i < block.strip_count; ++i, strips_.advance(strip))
      block.strips[i] = {strip.outer, strip.start, strip.size};
    // Two vectors are the least that keep the tile busy.
    constexpr int kUnit = 2 * kLanes;
    const Range units =
        part_of(ceil_div(cols_, kUnit), task / row_blocks_ % col_blocks_, col_blocks_);
    block.cols = {units.begin * kUnit, min(units.end * kUnit, cols_)};
    list_depth(part_of(depth_, depth_block, depth_blocks_), block);
  }

 private:
  // `range` counts through the terms' depths laid end to end.
  void list_depth(Range range, Block& block) const {
    block.depth = int(range.size());
    block.depth_run_count = 0;
    for (int t = 0; t < problem_.term_count; ++t) {
      const Term& term = problem_.terms[t];
      const int64_t depth = total(term.depth);
      for_each_run(term.depth, {max(range.begin, 0), min(range.end, depth)}, [&](Run& run, int) {
        block.depth_runs[block.depth_run_count++] = {
            &term, block.group * term.left.group + run.offset(term.left.cols),
            block.group * term.right.group + run.offset(term.right.rows), run.size};
      });
      range = {range.begin - depth, range.end - depth};
    }
  }

  const Contraction& problem_;
  const Strips strips_;
  const int64_t depth_, cols_, depth_blocks_;
  int64_t row_blocks_, col_blocks_;
};

}  // namespace stkernels::STK_ISA
