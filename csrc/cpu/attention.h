// Chooses the kernel for a pass of graph attention, and lists the edges of a sparse mask.
#pragma once

#include "attention_bands.h"
#include "attention_lists.h"
#include "attention_mask.h"

namespace stkernels::STK_ISA {

// As Topology's lists in stkernels/kernels/topology.py. They last as long as this does.
class MaskEdges {
 public:
  MaskEdges(const Attention& problem, int threads)
      : mask_(problem.mask),
        nodes_(problem.nodes),
        rows_(problem.topologies * nodes_),
        threads_(rows_ * nodes_ < 100000 ? 1 : threads),
        spans_(new int64_t[4 * rows_]) {
    for_each_row([&](int64_t row) {
      int64_t count = 0;
      for_each_flags(row, [&](int64_t, unsigned flags) { count += __builtin_popcount(flags); });
      spans_[2 * row + 1] = count;
    });
    lay_out(spans_);
  }
  MaskEdges(const MaskEdges&) = delete;
  ~MaskEdges() { delete[] spans_, delete[] neighbours_; }

  int64_t count() const { return spans_[2 * rows_ - 1]; }

  void list(Attention& problem) {
    neighbours_ = new int32_t[count() * (problem.backward ? 2 : 1)];
    for_each_row([&](int64_t row) {
      int32_t* to = neighbours_ + spans_[2 * row];
      for_each_flags(row, [&](int64_t j, unsigned flags) {
        for (; flags; flags &= flags - 1) *to++ = int32_t(j + __builtin_ctz(flags));
      });
    });
    problem.senders = {spans_, neighbours_};
    if (!problem.backward) return;

    int64_t* const spans = spans_ + 2 * rows_;
    int32_t* const receivers = neighbours_ + count();
    for (int64_t row = 0; row < rows_; ++row) spans[2 * row + 1] = 0;
    for_each_edge([&](int64_t sender_row, int32_t) { ++spans[2 * sender_row + 1]; });
    lay_out(spans);
    for (int64_t row = 0; row < rows_; ++row) spans[2 * row + 1] = spans[2 * row];
    for_each_edge([&](int64_t row, int32_t node) { receivers[spans[2 * row + 1]++] = node; });
    problem.receivers = {spans, receivers};
  }

 private:
  // From each row's count, which stands where its end will.
  void lay_out(int64_t* spans) const {
    for (int64_t row = 0, end = 0; row < rows_; ++row)
      spans[2 * row] = end, end = spans[2 * row + 1] += end;
  }

  template <class Body>
  void for_each_row(Body body) const {
    parallel_ranges(rows_, threads_, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) body(row);
    });
  }

  template <class Body>
  STK_INLINE void for_each_flags(int64_t row, Body body) const {
    for_each_vector(nodes_, [&](int64_t j, int lanes) STK_LAMBDA {
      body(j, lane_flags(load_bytes(mask_ + row * nodes_ + j, lanes) != 0));
    });
  }

  // Calls body(the sender's row, the receiver).
  template <class Body>
  void for_each_edge(Body body) const {
    for (int64_t first = 0; first < rows_; first += nodes_)
      for (int32_t node = 0; node < nodes_; ++node)
        for (int64_t e = spans_[2 * (first + node)]; e < spans_[2 * (first + node) + 1]; ++e)
          body(first + neighbours_[e], node);
  }

  const uint8_t* const mask_;
  const int64_t nodes_, rows_;
  const int threads_;
  int64_t* const spans_;  // of the senders, and then of the receivers
  int32_t* neighbours_ = nullptr;
};

static int64_t attention_workspace(const Attention& problem, AttentionChoice choice, int threads) {
  return max(lists_workspace(problem, threads),
             choice.in_bands ? BandedAttention(problem, threads).workspace() : 0);
}

static void attend(const Attention& given, AttentionChoice choice, int threads) {
  Attention problem = given;
  if (!problem.mask) return attend_lists(problem, threads);
  if (choice.most_listed_edges >= 0) {
    MaskEdges edges(problem, threads);
    if (edges.count() <= choice.most_listed_edges) {
      edges.list(problem);
      return attend_lists(problem, threads);
    }
  }
  BandedAttention bands(problem, threads);
  choice.in_bands&& bands.is_all_finite() ? bands.run() : attend_mask(problem, threads);
}

}  // namespace stkernels::STK_ISA
