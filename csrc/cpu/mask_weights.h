// The softmax's weights, not yet normalised, for a band of a mask's rows and a vector of lanes.
//
// For a slope from 0 to 1, exp(LeakyReLU(r + s)) = max(eʳ · eˢ, eᵃʳ · eᵃˢ). That takes four
// exponentials per node in place of one per edge, and no search for a row's largest logit. It is
// used while the senders' scores are close enough to share one shift.
#pragma once

#include "lane_group.h"

namespace stkernels::STK_ISA {

class MaskWeights {
 public:
  static constexpr int kBand = 12;

  Vec* senders;          // [nodes]: their scores
  Vec receivers[kBand];  // of the band
  Range band;

  static int64_t vectors_needed(int64_t nodes) { return 3 * nodes + kBand * row_vectors(nodes); }

  MaskWeights(const Attention& problem, Vec* memory)
      : senders(memory),
        problem_(problem),
        nodes_(problem.nodes),
        factors_(reinterpret_cast<Factors*>(memory + nodes_)),
        edges_(reinterpret_cast<uint32_t*>(memory + 3 * nodes_)) {}

  void begin_group(const LaneGroup& lanes) {
    lanes_ = &lanes;
    const float slope = problem_.slope;
    Vec top = splat(-kInfinity), excess = {};
    for (int64_t j = 0; j < nodes_; ++j)
      top = at_least(top, senders[j] = lanes.read(kSenderScores, j));
    for (int64_t j = 0; j < nodes_; ++j)
      excess += at_least(top - senders[j] - kMaxSpread, Vec{});  // NaN if a score is not finite
    top_ = top;
    is_factored_ = sum_lanes(excess) == 0 && slope >= 0 && slope <= 1;
    for (int64_t j = 0; is_factored_ && j < nodes_; ++j)
      factors_[j] = {exp(senders[j] - top), exp((senders[j] - top) * slope)};
  }

  void begin_band(Range rows) {
    band = rows;
    const float slope = problem_.slope;
    for (int r = 0; r < rows.size(); ++r) {
      read_edges(r);
      receivers[r] = lanes_->read(kReceiverScores, rows.begin + r);
    }
    for (int r = 0; r < rows.size(); ++r) {
      if (is_factored_) {
        // One of the two is 1, and the other is below it by the LeakyReLU's gap at the top score.
        const Vec top = receivers[r] + top_, gap = top * (1 - slope), one = splat(1);
        const Vec smaller = exp(top > 0 ? -gap : gap);
        const Vec nan_unless_finite = top - top;
        own_[r] = {(top > 0 ? one : smaller) + nan_unless_finite, top > 0 ? smaller : one};
      } else {
        Vec largest = splat(-kInfinity);
        for (int64_t j = 0; j < nodes_; ++j)
          largest = at_least(largest, logit(receivers[r] + senders[j], slope, Vec{}, edges(r)[j]));
        shifts_[r] = largest;
      }
    }
  }

  STK_INLINE auto is_absent(int r, int64_t j) const { return lacks(edges(r)[j]); }

  // Writes row r's weights for a block of senders to `all`, and with dropout those that are kept to
  // `kept`. Returns the sum of all.
  STK_INLINE Vec weigh(int r, Range block, Vec* all, Vec* kept) const {
    const uint32_t* const present = edges(r) + block.begin;
    const int64_t size = block.size();
    Vec total = {};
    if (is_factored_) {
      const Factors own = own_[r], *const factors = factors_ + block.begin;
      for (int64_t j = 0; j < size; ++j) {
        const Vec weight = at_least(own.above * factors[j].above, own.below * factors[j].below);
        total += all[j] = lacks(present[j]) ? Vec{} : weight;
      }
    } else {
      const Vec own = receivers[r], shift = shifts_[r], *const scores = senders + block.begin;
      const float slope = problem_.slope;
      for (int64_t j = 0; j < size; ++j) all[j] = logit(own + scores[j], slope, shift, present[j]);
      for (int64_t j = 0; j < size; ++j) total += all[j] = exp(all[j]);
    }
    if (problem_.drop_below) {
      const uint32_t first = edge_number(problem_, band.begin + r, block.begin, 0);
      const Bits key = lanes_->key;
      for (int64_t j = 0; j < size; ++j)
        kept[j] = unless_dropped(problem_, key, first + uint32_t(j), all[j]);
    }
    return total;
  }

 private:
  // No weight is then below e⁻²⁰, and rounding its exponent costs it under 1e-6.
  static constexpr float kMaxSpread = 20;

  struct Factors {
    Vec above, below;  // the LeakyReLU's bend
  };

  static STK_INLINE int64_t row_vectors(int64_t nodes) { return ceil_div(nodes, kLanes); }
  static STK_INLINE Mask lacks(uint32_t lanes) { return (lane_bits() & lanes) == 0; }
  // The mask is applied after `shift`, so a shift of −inf gives NaN only on a row's edges.
  static STK_INLINE Vec logit(Vec score, float slope, Vec shift, uint32_t lanes) {
    return lacks(lanes) ? splat(-kInfinity) : leaky_relu(score, slope) - shift;
  }

  // For each sender, a bit for each lane that has the edge.
  STK_INLINE uint32_t* edges(int r) const { return edges_ + r * row_vectors(nodes_) * kLanes; }

  STK_INLINE void read_edges(int r) const {
    const int64_t nodes = nodes_, node = band.begin + r;
    const bool is_shared = problem_.topologies == 1;
    // A row's last vector may read on into the next row, but not past the end of the mask.
    const bool has_slack = (nodes - node) * nodes >= row_vectors(nodes) * kLanes;
    const uint8_t* const row = problem_.mask + node * nodes;
    uint32_t* const to = edges(r);
    for_each_vector(nodes, [&](int64_t j, int count) STK_LAMBDA {
      const auto present = [&](int64_t graph) STK_LAMBDA {
        return (Bits)(load_bytes(row + graph * nodes * nodes + j, has_slack ? kLanes : count) != 0);
      };
      Bits bits = is_shared ? present(0) : Bits{};
      for (int lane = 0; !is_shared && lane < kLanes; ++lane)
        bits |= present(lanes_->graphs[lane]) & (1u << lane);
      __builtin_memcpy(to + j, &bits, sizeof(bits));
    });
  }

  const Attention& problem_;
  const int64_t nodes_;
  const LaneGroup* lanes_;
  Factors* factors_;  // [nodes]
  uint32_t* edges_;
  bool is_factored_;
  Vec top_, shifts_[kBand];
  Factors own_[kBand];
};

}  // namespace stkernels::STK_ISA
