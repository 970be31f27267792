// How a contraction's rows and columns, each a pair of axes, are cut to fit the matrix tile.
#pragma once

#include "tile.h"

namespace stkernels::STK_ISA {

// Consecutive indices of an inner axis, at one index of its outer axis. Pass it by reference: a
// copy reads it back in one piece, which waits for all earlier stores, and those miss the cache.
struct Run {
  int64_t outer, start;
  int size;
  int64_t offset(const Axis& strides) const {
    return outer * strides.outer + start * strides.inner;
  }
};

template <class T = float>
STK_INLINE T* address(const Operand& operand, int64_t group, const Run& rows, const Run& cols) {
  return (T*)operand.data + group * operand.group + rows.offset(operand.rows) +
         cols.offset(operand.cols);
}

// Whether a row's groups are neighbours in memory, so that a group's rows lie far apart.
STK_INLINE bool is_spread(const Operand& operand) {
  return operand.group > 0 && operand.group < operand.rows.inner && operand.cols.inner == 1;
}

STK_INLINE Operand transposed(const Operand& x) {
  return {x.data, x.group, x.cols, x.rows, x.half};
}

// out = left · right in each group, for a kernel that is made of products.
STK_INLINE Contraction plain_product(int64_t groups, int64_t rows, int64_t depth, int64_t cols,
                                     const Operand& left, const Operand& right,
                                     const Operand& out) {
  return {groups, {1, rows},       {1, cols}, 1,    {{left, right, {1, depth}}}, 1, 1,
          {},     Epilogue::store, 1,         {out}};
}

STK_INLINE int64_t total(const Axis& sizes) { return sizes.outer * sizes.inner; }

// Whether a pair of axes has one stride throughout.
STK_INLINE bool is_even(const Axis& sizes, const Axis& strides) {
  return sizes.outer == 1 || strides.outer == sizes.inner * strides.inner;
}

// Calls body(run, its place in `range`), where `range` counts through both axes.
template <class Body>
STK_INLINE void for_each_run(const Axis& sizes, Range range, Body body) {
  Run run = {0, range.begin, 0};
  if (range.begin >= sizes.inner && range.size() > 0)
    run.outer = range.begin / sizes.inner, run.start = range.begin % sizes.inner;
  for (int done = 0; done < range.size(); done += run.size, ++run.outer, run.start = 0) {
    run.size = int(min(sizes.inner - run.start, range.size() - done));
    body(run, done);
  }
}

// Strips are of nearly equal height, because a tile of one or two rows waits on latency.
// The short ones come first, where packing the panels keeps the load ports busy anyway.
class Strips {
 public:
  explicit Strips(const Axis& rows)
      : rows_(rows),
        inner_(ceil_div(rows.inner, kTileRows)),
        height_(rows.inner / inner_),
        short_(inner_ - rows.inner % inner_) {}

  int64_t count() const { return rows_.outer * inner_; }

  Run at(int64_t index) const {
    const int64_t inner = index % inner_;
    return {index / inner_, inner * height_ + max(0, inner - short_),
            int(height_ + (inner >= short_))};
  }

  // After the last strip comes the first.
  STK_INLINE void advance(Run& strip) const {
    if ((strip.start += strip.size) == rows_.inner) {
      strip.start = 0;
      if (++strip.outer == rows_.outer) strip.outer = 0;
    }
    strip.size = int(height_ + (strip.start >= short_ * height_));
  }

 private:
  Axis rows_;
  int64_t inner_, height_, short_;
};

// Likewise, panels are of nearly equal width. This is that of the next, with `left` columns to go.
STK_INLINE int panel_width(int64_t left) {
  if (left <= kPanelCols) return int(left);
  const int64_t missing = -ceil_div(left, kLanes) & (kTileVectors - 1);
  const bool is_narrow = kTileVectors > 2 && ceil_div(left, kPanelCols) <= missing;
  return kPanelCols - (is_narrow ? kLanes : 0);
}

}  // namespace stkernels::STK_ISA
