// The contraction: sums of strided matrix products, finished by an epilogue.
// A strip of the left operand stays in L1 and meets each panel of the right block in L2.
#pragma once

#include "blocking.h"
#include "dots.h"
#include "epilogues.h"
#include "pack.h"
#include "small.h"

namespace stkernels::STK_ISA {

// A panel is packed as floats before it is paired, so the last needs twice its room.
constexpr int kPanelRoom = (kBlockCols + kPanelCols) * kFloatDepth;

struct Workspace {
  float strip[kTileRows * kStripStride];
  float panels[kPanelRoom + kLanes];
  float sums[kBlockStrips * kTileRows * kSumStride];
  PanelSource sources[kMaxDepth];
  Block blocks[2];
  PrefetchQueue ahead;
};

// One thread's work on a contraction.
template <class Left, class Right>
class Worker {
 public:
  Worker(const Contraction& problem, const Blocking& blocking)
      : problem_(problem),
        blocking_(blocking),
        pairs_(blocking.pairs),
        space_(*static_cast<Workspace*>(thread_scratch(sizeof(Workspace)))) {}

  void run(Range tasks) {
    const int64_t begin = tasks.begin * blocking_.blocks_per_task();
    const int64_t end = tasks.end * blocking_.blocks_per_task();
    blocking_.describe(begin, space_.blocks[begin % 2]);
    for (int64_t index = begin; index < end; ++index) {
      Block* next = index + 1 < end ? &space_.blocks[(index + 1) % 2] : nullptr;
      if (next) blocking_.describe(index + 1, *next);
      run_block(space_.blocks[index % 2], next);
    }
  }

 private:
  static const Left* left_of(const DepthRun& run) { return (Left*)run.term->left.data + run.left; }
  static const Right* right_of(const DepthRun& run) {
    return (Right*)run.term->right.data + run.right;
  }

  void run_block(const Block& block, const Block* next) {
    const bool keeps_panels = next && block.first && block.last && next->group == block.group &&
                              next->cols.begin == block.cols.begin;
    for (int position = 0; position < block.strip_count; ++position) {
      const Run& rows = block.strips[position];
      // Sums outlive their strip only when the depth takes several blocks.
      float* sums =
          space_.sums + (block.first && block.last ? 0 : position * kTileRows * kSumStride);

      space_.ahead.clear();
      // Groups that are neighbours in memory have rows far apart, which need a longer lead.
      const bool leads = next && next->group != block.group && position < next->strip_count;
      if (leads && is_spread(problem_.operands[0]))
        queue_operands(*next, next->strips[position]);
      else if (block.last)
        queue_operands(block, rows);
      if (leads && is_spread(problem_.terms[0].left))
        queue_strip(*next, next->strips[position]);
      else if (position + 1 < block.strip_count)
        queue_strip(block, block.strips[position + 1]);
      else if (next)
        queue_strip(*next, next->strips[0]);
      if (next) queue_share(*next, position, block.strip_count, !keeps_panels);

      pack_strip(block, rows);
      multiply_strip(block, rows, position == 0 && !has_panels_, sums);
      if (block.last) finish(problem_, block.group, rows, block.cols, sums);
    }
    has_panels_ = keeps_panels;
  }

  __attribute__((noinline)) void pack_strip(const Block& block, const Run& rows) {
    float* to = space_.strip;
    if (pairs_ && pair_strip(block, rows)) return;
    for (int d = 0; d < block.depth_run_count; ++d) {
      const DepthRun& run = block.depth_runs[d];
      const Operand& left = run.term->left;
      pack(to, kStripStride, left_of(run) + rows.offset(left.rows), left.rows.inner,
           left.cols.inner, rows.size, run.size);
      to += run.size;
    }
    for (int r = 0; pairs_ && r < rows.size; ++r)
      pair_along(space_.strip + r * kStripStride, space_.strip + r * kStripStride, block.depth);
  }

  // Straight from the left operand, if no pair straddles two runs.
  bool pair_strip(const Block& block, const Run& rows) {
    float* to = space_.strip;
    for (int d = 0; d < block.depth_run_count; ++d) {
      const DepthRun& run = block.depth_runs[d];
      const Operand& left = run.term->left;
      if (left.cols.inner != 1 || (run.size % 2 && d + 1 < block.depth_run_count)) return false;
      const Left* from = left_of(run) + rows.offset(left.rows);
      for (int r = 0; r < rows.size; ++r)
        pair_along(to + r * kStripStride, from + r * left.rows.inner, run.size);
      to += run.size / 2;
    }
    return true;
  }

  void pair_panel(const Block& block, int cols, float* to) {
    const Right* waiting = nullptr;
    for (int d = 0; d < block.depth_run_count; ++d) {
      const PanelSource source = space_.sources[d];
      const Right* const data = (const Right*)source.data;
      const int used = waiting != nullptr, whole = (source.depth - used) / 2 * 2;
      if (waiting) pair_across(to, waiting, data, cols), to += kPanelCols;
      pair_rows(to, kPanelCols, data + used * source.stride, source.stride, whole, cols);
      to += whole / 2 * kPanelCols;
      waiting = used + whole < source.depth ? data + (used + whole) * source.stride : nullptr;
    }
    if (waiting) pair_across<Right>(to, waiting, nullptr, cols);
  }

  // Returns the panel's sources if the tile can pack it on the way. Otherwise packs it now.
  __attribute__((noinline)) const PanelSource* prepare_panel(const Block& block, Range cols,
                                                             float* panel) {
    Run runs[kPanelCols];
    runs[0] = {};
    int count = 0;
    for_each_run(problem_.cols, cols, [&](const Run& run, int) { runs[count++] = run; });
    bool direct = true;
    for (int d = 0; d < block.depth_run_count; ++d) {
      const DepthRun& run = block.depth_runs[d];
      const Operand& right = run.term->right;
      space_.sources[d] = {right_of(run) + runs[0].offset(right.cols), right.rows.inner, run.size};
      direct &= right.cols.inner == 1 && (count == 1 || is_even(problem_.cols, right.cols));
    }
    if (direct && pairs_) return pair_panel(block, int(cols.size()), panel), nullptr;
    if (direct) return space_.sources;
    float* to = panel;
    for (int d = 0; d < block.depth_run_count; to += block.depth_runs[d++].size * kPanelCols)
      gather(block.depth_runs[d], runs, count, to);
    if (pairs_) pair_rows(panel, kPanelCols, panel, kPanelCols, block.depth, cols.size());
    return nullptr;
  }

  // Lanes past the last column may hold anything: their sums are never stored.
  static STK_INLINE void gather(const DepthRun& depth, const Run* runs, int count, float* panel) {
    const Operand& right = depth.term->right;
    // What adjacent columns write past their end must be overwritten later, so they go by rows.
    const int rows = right.cols.inner == 1 && count > 1 ? 1 : depth.size;
    for (int k = 0; k < depth.size; k += rows) {
      float* to = panel + k * kPanelCols;
      for (int c = 0; c < count; to += runs[c++].size)
        pack(to, kPanelCols, right_of(depth) + k * right.rows.inner + runs[c].offset(right.cols),
             right.rows.inner, right.cols.inner, rows, runs[c].size);
    }
  }

  void multiply_strip(const Block& block, const Run& rows, bool pack_panels, float* sums) {
    const int depth = pairs_ ? int(pairs_in(block.depth)) : block.depth;
    const Range cols = block.cols;
    space_.ahead.spread_over(ceil_div(cols.size(), kPanelCols) * ceil_div(depth, kPrefetchEvery));
    Tile tile = {space_.strip, space_.panels, sums, depth, !block.first, pairs_, nullptr};
    for (int64_t c = cols.begin; c < cols.end; c += tile.cols) {
      tile.cols = panel_width(cols.end - c);
      if (pack_panels) tile.sources = prepare_panel(block, {c, c + tile.cols}, tile.panel);
      multiply(rows.size, int(ceil_div(tile.cols, kLanes)), tile, space_.ahead);
      tile.panel += depth * kPanelCols;
      tile.sums += tile.cols;
    }
  }

  // What the epilogue of this strip reads and writes.
  __attribute__((noinline)) void queue_operands(const Block& block, const Run& rows) {
    for_each_run(problem_.cols, block.cols, [&](const Run& cols, int) STK_LAMBDA {
      for (int i = problem_.addend.data ? -1 : 0; i < problem_.operand_count; ++i) {
        const Operand& operand = i < 0 ? problem_.addend : problem_.operands[i];
        with_type(operand.half, [&](auto type) STK_LAMBDA {
          space_.ahead.add(address<decltype(type)>(operand, block.group, rows, cols),
                           operand.rows.inner, {0, rows.size}, cols.size);
        });
      }
    });
  }

  // A strip of a left operand that is contiguous along the depth.
  __attribute__((noinline)) void queue_strip(const Block& block, const Run& rows) {
    for (int d = 0; d < block.depth_run_count; ++d) {
      const DepthRun& run = block.depth_runs[d];
      const Operand& left = run.term->left;
      if (left.cols.inner == 1)
        space_.ahead.add(left_of(run) + rows.offset(left.rows), left.rows.inner, {0, rows.size},
                         run.size);
    }
  }

  // Part `index` of `parts` of what a block needs at once: its right operand, and a transposed
  // left operand, whose strips share their cache lines.
  __attribute__((noinline)) void queue_share(const Block& block, int64_t index, int64_t parts,
                                             bool with_right) {
    const Run top = block.strips[0], bottom = block.strips[block.strip_count - 1];
    for (int d = 0; d < block.depth_run_count; ++d) {
      const DepthRun& run = block.depth_runs[d];
      const Operand &left = run.term->left, &right = run.term->right;
      const Range depth = part_of(run.size, index, parts);
      const Axis sizes =
          is_even(problem_.cols, right.cols) ? Axis{1, block.cols.end} : problem_.cols;
      for_each_run(sizes, with_right ? block.cols : Range{}, [&](const Run& cols, int) STK_LAMBDA {
        const Right* data = right_of(run) + cols.offset(right.cols);
        if (right.cols.inner == 1)
          space_.ahead.add(data, right.rows.inner, depth, cols.size);
        else if (right.rows.inner == 1)
          space_.ahead.add(data, right.cols.inner, part_of(cols.size, index, parts), run.size);
      });
      if (left.cols.inner == 1 || left.rows.inner != 1) continue;
      for (int64_t outer = top.outer; outer <= bottom.outer; ++outer) {
        const int64_t begin = outer == top.outer ? top.start : 0;
        const int64_t end =
            outer == bottom.outer ? bottom.start + bottom.size : problem_.rows.inner;
        space_.ahead.add(left_of(run) + outer * left.rows.outer + begin, left.cols.inner, depth,
                         end - begin);
      }
    }
  }

  const Contraction& problem_;
  const Blocking& blocking_;
  const bool pairs_;
  bool has_panels_ = false;  // from the block before
  Workspace& space_;
};

template <class Left, class Right>
void contract_as(const Contraction& problem, int threads) {
  if (is_small(problem))
    return contract_in_place(problem, threads, sum_outer_products<Left, Right>);
  if (is_dots(problem)) return contract_in_place(problem, threads, sum_dots<Left, Right>);
  const Blocking blocking(problem, threads);
  parallel_ranges(blocking.tasks(), threads,
                  [&](Range tasks) { Worker<Left, Right>(problem, blocking).run(tasks); });
}

inline void contract(const Contraction& problem, int threads) {
  with_type(problem.terms[0].left.half, [&](auto left) {
    with_type(problem.terms[0].right.half, [&](auto right) {
      contract_as<decltype(left), decltype(right)>(problem, is_brief(problem) ? 1 : threads);
    });
  });
}

}  // namespace stkernels::STK_ISA
