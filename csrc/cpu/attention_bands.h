// Graph attention over a mask, for too few graphs and heads to fill a vector. The lanes hold
// senders instead. A band of each head's weights is made, and then meets the values in `contract`.
#pragma once

#include "../attention/edge.h"
#include "contract.h"

namespace stkernels::STK_ISA {

class BandedAttention {
 public:
  BandedAttention(const Attention& problem, int threads)
      : problem_(problem),
        threads_(threads),
        nodes_(problem.nodes),
        heads_(problem.heads),
        pitch_(ceil_div(nodes_, kLanes) * kLanes),
        bands_(ceil_div(nodes_, max(96, (1 << 18) / (heads_ * pitch_)))),
        plane_(ceil_div(nodes_, bands_) * pitch_) {}

  int64_t workspace() const { return heads_ * (pitch_ + plane_) * (problem_.backward ? 2 : 1); }

  // In a product, 0 · NaN would carry a NaN to nodes that are not its neighbours.
  bool is_all_finite() const {
    Vec zero = {};
    constexpr FieldName kRead[] = {kValues, kReceiverScores, kSenderScores, kGrad};
    for (FieldName name : kRead) {
      const int64_t width = name == kValues || name == kGrad ? problem_.channels : 1;
      for (int64_t graph = 0; problem_.fields[name].data && graph < problem_.graphs; ++graph)
        for (int64_t node = 0; node < nodes_; ++node)
          for (int64_t head = 0; head < heads_; ++head) {
            Vec row = {};
            for_each_vector(width, [&](int64_t c, int lanes) STK_LAMBDA {
              row += 0.0f * load(at(name, graph, node, head) + c, lanes);
            });
            zero += row;
          }
    }
    return !has_nan(zero);
  }

  void run() {
    senders_ = problem_.workspace, weights_ = senders_ + heads_ * pitch_;
    dots_ = weights_ + heads_ * plane_, grad_senders_ = dots_ + heads_ * plane_;
    for (graph_ = 0; graph_ < problem_.graphs; ++graph_) {
      for (int64_t head = 0; head < heads_; ++head)
        for (int64_t j = 0; j < pitch_; ++j)
          senders_[head * pitch_ + j] = j < nodes_ ? *at(kSenderScores, graph_, j, head) : 0;
      for (int64_t band = 0; band < bands_; ++band)
        problem_.backward ? backward(part_of(nodes_, band, bands_))
                          : forward(part_of(nodes_, band, bands_));
      for (int64_t head = 0; problem_.backward && head < heads_; ++head)
        for (int64_t j = 0; j < nodes_; ++j)
          *at(kGradSender, graph_, j, head) = grad_senders_[head * pitch_ + j];
    }
  }

 private:
  void forward(Range band) {
    weigh<false>(band);
    multiply(band.size(), nodes_, problem_.channels, of_band(weights_), rows(kValues, 0),
             rows(kOut, band.begin), problem_.fields[kBias].data ? rows(kBias, 0) : Operand{});
  }

  void backward(Range band) {
    const int64_t size = band.size(), channels = problem_.channels;
    const Operand grad = rows(kGrad, band.begin), grad_values = rows(kGradValues, 0);
    multiply(size, channels, nodes_, grad, transposed(rows(kValues, 0)), of_band(dots_), {});
    weigh<true>(band);
    multiply(nodes_, size, channels, transposed(of_band(weights_)), grad, grad_values,
             band.begin ? grad_values : Operand{});
    float one = 1;
    const Operand sums = {grad_senders_, pitch_, {}, {0, 1}};
    multiply(1, size, nodes_, {&one}, of_band(dots_), sums, band.begin ? sums : Operand{});
  }

  template <bool Backward>
  void weigh(Range band) const {
    const int64_t count = heads_ * band.size();
    parallel_ranges(count, count * pitch_ < 10000 ? 1 : threads_, [&](Range tasks) {
      for (int64_t task = tasks.begin; task < tasks.end; ++task)
        weigh_row<Backward>(task / band.size(), band.begin, task % band.size());
    });
  }

  // Leaves the weights that dropout keeps. `Backward` turns the dots into the scores' gradients.
  template <bool Backward>
  void weigh_row(int64_t head, int64_t first, int64_t r) const {
    const Attention& problem = problem_;
    const int64_t node = first + r, nodes = nodes_;
    const uint8_t* const edges =
        problem.mask + (graph_ % problem.topologies * nodes + node) * nodes;
    const float own = *at(kReceiverScores, graph_, node, head), slope = problem.slope;
    const float* const senders = senders_ + head * pitch_;
    float* const weights = weights_ + head * plane_ + r * pitch_;
    float* const dots = Backward ? dots_ + head * plane_ + r * pitch_ : nullptr;
    const Bits key = stream_key(problem, Bits{} + uint32_t(graph_ * heads_ + head));
    const Bits numbers = edge_number(problem, node, 0, 0) + lane_numbers();
    const bool drops = problem.drop_below;
    const auto kept = [&](int64_t j, Vec x) STK_LAMBDA {
      return drops ? unless_dropped(problem, key, numbers + uint32_t(j), x) : x;
    };

    Vec peak = splat(-kInfinity);
    for_each_vector(nodes, [&](int64_t j, int lanes) STK_LAMBDA {
      const Vec logit = leaky_relu(own + load(senders + j), slope);
      const Vec masked = load_bytes(edges + j, lanes) != 0 ? logit : splat(-kInfinity);
      store(weights + j, masked), peak = at_least(masked, peak);
    });
    // The scores are finite here, but their sum can overflow to −inf on every edge of the row.
    const float row_max = max_lane(peak);
    const float shift = row_max == -kInfinity && !has_edge(edges) ? 0.0f : row_max;
    RowSums<Vec> lanes = {};
    for_each_bunch(weights, pitch_, [&](int64_t start, int, auto& bunch) STK_LAMBDA {
      for (Vec& logit : bunch) logit -= shift;
      exp(bunch);
      int64_t j = start;
      for (const Vec& weight : bunch) {
        store(weights + j, weight);
        if (Backward) {
          const Vec dot = weight == 0.0f ? Vec{} : kept(j, load(dots + j));
          store(dots + j, dot), lanes.add(own + load(senders + j), weight, dot);
        } else {
          lanes.above += weight;
        }
        j += kLanes;
      }
    });
    const Quad all = sum_each({lanes.above, lanes.below, lanes.dots_above, lanes.dots_below});
    const RowSums<float> sums = {all[0], all[1], all[2], all[3]};
    const float scale = sums.inverse_total() * problem.keep_scale;
    const Vec mean_dot = splat(sums.mean_dot());
    if (Backward) *at(kGradReceiver, graph_, node, head) = sums.receiver_gradient(problem);
    for (int64_t j = 0; j < nodes; j += kLanes) {
      const Vec weight = load(weights + j) * scale;
      if (Backward)
        store(dots + j,
              score_gradient(own + load(senders + j), slope, weight, load(dots + j), mean_dot));
      store(weights + j, kept(j, weight));
    }
  }

  bool has_edge(const uint8_t* mask_row) const {
    unsigned flags = 0;
    for_each_vector(nodes_, [&](int64_t j, int lanes) STK_LAMBDA {
      flags |= lane_flags(load_bytes(mask_row + j, lanes) != 0);
    });
    return flags != 0;
  }

  STK_INLINE float* at(FieldName name, int64_t graph, int64_t node, int64_t head) const {
    const Field& field = problem_.fields[name];
    return field.data + graph * field.graph + node * field.node + head * field.head;
  }

  // Matrices of which each head has one.
  Operand rows(FieldName name, int64_t first) const {
    const Field& field = problem_.fields[name];
    return {at(name, graph_, first, 0), field.head, {0, field.node}, {0, 1}};
  }
  Operand of_band(float* data) const { return {data, plane_, {0, pitch_}, {0, 1}}; }

  void multiply(int64_t rows, int64_t depth, int64_t cols, const Operand& left,
                const Operand& right, const Operand& out, const Operand& addend) const {
    Contraction all = plain_product(heads_, rows, depth, cols, left, right, out);
    all.addend = addend;
    contract(all, threads_);
  }

  const Attention& problem_;
  const int threads_;
  const int64_t nodes_, heads_, pitch_, bands_, plane_;
  int64_t graph_;
  float *senders_, *grad_senders_;  // [heads, pitch]
  float *weights_, *dots_;          // [heads, band, pitch]
};

}  // namespace stkernels::STK_ISA
