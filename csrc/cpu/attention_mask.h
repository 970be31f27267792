// Graph attention over a mask. Every number here is a vector of (graph, head) lanes, so nothing is
// padded or summed across a vector, and a graph of 7 nodes fills the matrix tile like a large one.
// A band of receivers meets a block of senders at a time.
#pragma once

#include "mask_weights.h"
#include "tile.h"

namespace stkernels::STK_ISA {

class MaskedAttention {
 public:
  explicit MaskedAttention(const Attention& problem)
      : problem_(problem),
        nodes_(problem.nodes),
        channels_(problem.channels),
        bands_(ceil_div(nodes_, kBand)),
        blocks_(ceil_div(nodes_, kBlock)),
        softmax_(problem, divide_memory()) {}

  void run(const LaneGroup& lanes, const LaneGroup& next) {
    softmax_.begin_group(lanes);
    problem_.backward ? backward(lanes, next) : forward(lanes, next);
  }

 private:
  static constexpr int kBand = MaskWeights::kBand;
  static constexpr int kBlock = 30;  // no power of two, whose strides would collide in L1

  // Returns what is left for the softmax.
  Vec* divide_memory() {
    const int64_t matrix = nodes_ * channels_, band = kBand * nodes_;
    const int64_t own = nodes_ + 2 * matrix + (kBand + 1) * channels_ + 3 * band;
    grad_senders_ = (Vec*)thread_scratch(sizeof(Vec) * (own + MaskWeights::vectors_needed(nodes_)));
    values_ = grad_senders_ + nodes_, grad_values_ = values_ + matrix;
    rows_ = grad_values_ + matrix, bias_ = rows_ + kBand * channels_;
    weights_ = bias_ + channels_, dots_ = weights_ + band;
    kept_ = problem_.drop_below ? dots_ + band : weights_;
    return grad_senders_ + own;
  }

  // Blocks are of nearly equal size.
  template <class Body>
  STK_INLINE void for_each_block(Body body) const {
    const int64_t size = ceil_div(nodes_, blocks_);
    for (int64_t j = 0; j < nodes_; j += size) body(Range{j, min(j + size, nodes_)});
  }

  void forward(const LaneGroup& lanes, const LaneGroup& next) {
    for (int64_t j = 0; j < nodes_; ++j) lanes.read_row(kValues, j, values_ + j * channels_, 1);
    for (int64_t c = 0; c < channels_; ++c) bias_[c] = Vec{};
    if (problem_.fields[kBias].data) lanes.read_row(kBias, 0, bias_, 1);

    for (int64_t index = 0; index < bands_; ++index) {
      const Range band = part_of(nodes_, index, bands_);
      softmax_.begin_band(band);
      Vec totals[kBand];
      for_each_block([&](Range block) STK_LAMBDA {
        const int64_t size = block.size();
        for (int r = 0; r < band.size(); ++r) {
          if (block.begin == 0) totals[r] = Vec{}, prefetch(next, band.begin + r, kValues, kOut);
          totals[r] += softmax_.weigh(r, block, weights_ + r * size, kept_ + r * size);
        }
        multiply_cached<Vec>({kept_, size, 1, values_ + block.begin * channels_, channels_, rows_,
                              channels_, size, block.begin > 0},
                             band.size(), channels_);
      });
      for (int r = 0; r < band.size(); ++r) {
        const Vec *const row = rows_ + r * channels_, *const bias = bias_;
        const Vec scale = inverse_of(totals[r]) * problem_.keep_scale;
        Vec sum = {};
        const auto finish = [&](int64_t c)
                                STK_LAMBDA { return sum += row[c], row[c] * scale + bias[c]; };
        lanes.write_row(kOut, band.begin + r, finish);
        if (has_nan(sum)) {
          sum_over_edges(r);
          lanes.write_row(kOut, band.begin + r, finish);
        }
      }
    }
  }

  // In the product, 0 · NaN carries a NaN to nodes that are not its neighbours. This does not.
  __attribute__((noinline)) void sum_over_edges(int r) {
    Vec* const row = rows_ + r * channels_;
    for (int64_t c = 0; c < channels_; ++c) row[c] = Vec{};
    softmax_.weigh(r, {0, nodes_}, weights_, kept_);
    for (int64_t j = 0; j < nodes_; ++j)
      for (int64_t c = 0; c < channels_; ++c)
        row[c] += kept_[j] * (softmax_.is_absent(r, j) ? Vec{} : values_[j * channels_ + c]);
  }

  void backward(const LaneGroup& lanes, const LaneGroup& next) {
    // Here each block of the values is [channels, senders].
    for_each_block([&](Range block) STK_LAMBDA {
      Vec* const values = values_ + block.begin * channels_;
      for (int64_t j = 0; j < block.size(); ++j)
        lanes.read_row(kValues, block.begin + j, values + j, block.size());
    });
    for (int64_t j = 0; j < nodes_; ++j) grad_senders_[j] = Vec{};
    for (int64_t index = 0; index < bands_; ++index) {
      softmax_.begin_band(part_of(nodes_, index, bands_));
      RowSums<Vec> sums[kBand];
      sum_band(lanes, next, sums);
      differentiate_band(lanes, sums);
    }
    for (int64_t j = 0; j < nodes_; ++j) {
      lanes.write(kGradSender, j, grad_senders_[j]);
      const Vec* const row = grad_values_ + j * channels_;
      lanes.write_row(kGradValues, j, [&](int64_t c) STK_LAMBDA { return row[c]; });
    }
  }

  // Leaves the band's incoming gradients, weights and dots.
  __attribute__((noinline)) void sum_band(const LaneGroup& lanes, const LaneGroup& next,
                                          RowSums<Vec>* sums) {
    const Range band = softmax_.band;
    for (int r = 0; r < band.size(); ++r) {
      lanes.read_row(kGrad, band.begin + r, rows_ + r * channels_, 1);
      sums[r] = RowSums<Vec>{};
    }
    for_each_block([&](Range block) STK_LAMBDA {
      const int64_t size = block.size(), start = block.begin * band.size();
      multiply_cached<Vec>({rows_, channels_, 1, values_ + block.begin * channels_, size,
                            dots_ + start, size, channels_, false},
                           band.size(), size);
      for (int r = 0; r < band.size(); ++r) {
        if (block.begin == 0) prefetch(next, band.begin + r, kValues, kGrad, kGradValues);
        const int64_t place = start + r * size;
        Vec *const weights = weights_ + place, *const kept = kept_ + place;
        Vec* const dots = dots_ + place;
        softmax_.weigh(r, block, weights, kept);
        const Vec own = softmax_.receivers[r], *const senders = softmax_.senders + block.begin;
        RowSums<Vec> row = sums[r];
        for (int64_t j = 0; j < size; ++j) {
          dots[j] = kept[j] == 0.0f ? Vec{} : dots[j];
          row.add(own + senders[j], weights[j], dots[j]);
        }
        sums[r] = row;
      }
    });
  }

  __attribute__((noinline)) void differentiate_band(const LaneGroup& lanes,
                                                    const RowSums<Vec>* sums) {
    const Range band = softmax_.band;
    const float slope = problem_.slope;
    // The weights stay as they are, and each receiver's gradient takes their scale.
    Vec scales[kBand], mean_dots[kBand];
    for (int r = 0; r < band.size(); ++r) {
      const RowSums<Vec> own = sums[r];
      const Vec scale = scales[r] = own.inverse_total() * problem_.keep_scale;
      mean_dots[r] = own.mean_dot();
      lanes.write(kGradReceiver, band.begin + r, own.receiver_gradient(problem_));
      Vec* const row = rows_ + r * channels_;
      for (int64_t c = 0, end = channels_; c < end; ++c) row[c] *= scale;
    }
    for_each_block([&](Range block) STK_LAMBDA {
      const int64_t size = block.size(), start = block.begin * band.size();
      const Vec* const senders = softmax_.senders + block.begin;
      Vec* const gradients = grad_senders_ + block.begin;
      for (int r = 0; r < band.size(); ++r) {
        const Vec *const weights = weights_ + start + r * size, *dots = dots_ + start + r * size;
        const Vec own = softmax_.receivers[r], scale = scales[r], mean_dot = mean_dots[r];
        for (int64_t j = 0; j < size; ++j)
          gradients[j] +=
              scale * score_gradient(own + senders[j], slope, weights[j], dots[j], mean_dot);
      }
      multiply_cached<Vec>(
          {kept_ + start, 1, size, rows_, channels_, grad_values_ + block.begin * channels_,
           channels_, band.size(), band.begin > 0},
          size, channels_);
    });
  }

  template <class... Names>
  static STK_INLINE void prefetch(const LaneGroup& next, int64_t node, Names... names) {
    (next.prefetch(names, node), ...);
  }

  const Attention& problem_;
  const int64_t nodes_, channels_, bands_, blocks_;
  Vec* grad_senders_;             // [nodes]
  Vec *values_, *grad_values_;    // [nodes, channels]
  Vec *rows_, *bias_;             // [band, channels] and [channels]
  Vec *weights_, *kept_, *dots_;  // [blocks, band, block]
  MaskWeights softmax_;
};

static void attend_mask(const Attention& problem, int threads) {
  const int64_t streams = problem.graphs * problem.heads;
  parallel_ranges(ceil_div(streams, kLanes), threads, [&](Range groups) {
    MaskedAttention attention(problem);
    for_each_group(
        groups, [&](int64_t i) { return LaneGroup(problem, i * kLanes, streams - i * kLanes); },
        [&](const LaneGroup& lanes, const LaneGroup& next) { attention.run(lanes, next); });
  });
}

}  // namespace stkernels::STK_ISA
