// Graph attention over edge lists. The softmax runs on a vector of (graph, head) lanes, which
// share their edges. The channels stay where they lie, so no large tensor is transposed.
#pragma once

#include "../attention/rows.h"
#include "lane_group.h"

namespace stkernels::STK_ISA {

// The `Lanes` of attention/rows.h.
class ListLanes {
 public:
  using Real = Vec;
  static constexpr int kChunk = 32;  // so that the rows read for the dots are still in L1
  using Edges = Chunk<kChunk>;

  const LaneGroup& group;
  const Bits key;
  const int64_t topology;

  // `scalars` is [nodes, kNodeScalars].
  ListLanes(const Attention& problem, const LaneGroup& group, Vec* scalars)
      : group(group),
        key(group.key),
        topology(problem.topologies > 1 ? group.graphs[0] : 0),
        problem_(problem),
        scalars_(scalars) {}

  static STK_INLINE Vec exp(Vec x) { return STK_ISA::exp(x); }
  STK_INLINE Vec get(NodeScalar which, int64_t node) const { return scalar(which, node); }
  STK_INLINE void set(NodeScalar which, int64_t node, Vec x) const { scalar(which, node) = x; }
  STK_INLINE void write(FieldName name, int64_t node, Vec x) const { group.write(name, node, x); }

  void read_scores(Range nodes) const {
    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      set(kReceiver, node, group.read(kReceiverScores, node));
      set(kSender, node, group.read(kSenderScores, node));
    }
  }

  STK_INLINE void dots(FieldName own, int64_t node, FieldName others, const Edges& chunk,
                       Vec* out) const {
    for (int k = 0; k < chunk.count; ++k) out[k] = Vec{};
    for_each_block([&](auto block) STK_LAMBDA {
      constexpr int L = block.kHeads, V = block.kVectors;
      Vec row[L][V];
      block.each([&](int l, int v)
                     STK_LAMBDA { row[l][v] = block.load(at(own, block.lane + l, node), v); });
      for (int k = 0; k < chunk.count; ++k) {
        Vec sums[L];
        block.each([&](int l, int v) STK_LAMBDA {
          const Vec other = block.load(at(others, block.lane + l, chunk.nodes[k]), v);
          sums[l] = multiply_add(row[l][v], other, v ? sums[l] : Vec{});
        });
        float* const to = reinterpret_cast<float*>(out + k) + block.lane;
        if constexpr (L == 4)
          store_quad(to, load_quad(to) + sum_each(sums));
        else
          *to += sum_lanes(sums[0]);
      }
    });
  }

  STK_INLINE void add_rows(FieldName to, int64_t node, FieldName from, const Edges& chunk,
                           const Vec* weights, Vec scale, bool has_bias) const {
    for_each_block([&](auto block) STK_LAMBDA {
      Vec sums[block.kHeads][block.kVectors];
      block.each([&](int l, int v) STK_LAMBDA { sums[l][v] = Vec{}; });
      for (int k = 0; k < chunk.count; ++k) {
        block.each([&](int l, int v) STK_LAMBDA {
          const int lane = block.lane + l;
          sums[l][v] += splat(weights[k][lane]) * block.load(at(from, lane, chunk.nodes[k]), v);
        });
      }
      const auto each_sum = [&](auto update) STK_LAMBDA {
        block.each([&](int l, int v) STK_LAMBDA { update(sums[l][v], block.lane + l, v); });
      };
      if (!chunk.first)
        each_sum([&](Vec& sum, int l, int v) STK_LAMBDA { sum += block.load(at(to, l, node), v); });
      if (chunk.last) each_sum([&](Vec& sum, int l, int) STK_LAMBDA { sum *= scale[l]; });
      if (chunk.last && has_bias)
        each_sum([&](Vec& sum, int l, int v) STK_LAMBDA { sum += block.load(at(kBias, l, 0), v); });
      float* rows[block.kHeads];
      block.each([&](int l, int) STK_LAMBDA { rows[l] = at(to, block.lane + l, node); });
      block.each([&](int l, int v) STK_LAMBDA { block.store(rows[l], v, sums[l][v]); });
    });
  }

  STK_INLINE void prefetch_scalars(int64_t node) const {
    for (int i = 0; i < kNodeScalars * kLanes; i += 16)
      __builtin_prefetch(reinterpret_cast<float*>(&scalar(kReceiver, node)) + i, 0, 2);
  }

 private:
  // The channels of some lanes that are in registers together.
  template <int Heads, int Vectors, bool Whole>
  struct Block {
    static constexpr int kHeads = Heads, kVectors = Vectors;
    int lane;
    int64_t channel;
    int width;  // of a vector that is not whole

    template <class Body>
    STK_INLINE void each(Body body) const {
      STK_UNROLL
      for (int i = 0; i < Heads * Vectors; ++i) body(i / Vectors, i % Vectors);
    }
    STK_INLINE Vec load(const float* row, int v) const {
      return STK_ISA::load(row + channel + v * kLanes, Whole ? kLanes : width);
    }
    STK_INLINE void store(float* row, int v, Vec x) const {
      STK_ISA::store(row + channel + v * kLanes, x, Whole ? kLanes : width);
    }
  };

  template <int Heads, int Vectors, class Body>
  STK_INLINE void for_channels(int lane, int64_t channel, Body body) const {
    const int64_t channels = problem_.channels;
    for (; channel + Vectors * kLanes <= channels; channel += Vectors * kLanes)
      body(Block<Heads, Vectors, true>{lane, channel});
    if constexpr (Vectors > 1)
      for_channels<Heads, Vectors / 2>(lane, channel, body);
    else if (channel < channels)
      body(Block<Heads, 1, false>{lane, channel, int(channels - channel)});
  }

  template <class Body>
  STK_INLINE void for_each_block(Body body) const {
    int lane = 0;
    for (; lane + 4 <= group.active; lane += 4) for_channels<4, 2>(lane, 0, body);
    for (; lane < group.active; ++lane) for_channels<1, 4>(lane, 0, body);
  }

  STK_INLINE float* at(FieldName name, int lane, int64_t node) const {
    return group.at(name, lane, node);
  }
  STK_INLINE Vec& scalar(NodeScalar which, int64_t node) const {
    return scalars_[node * kNodeScalars + which];
  }

  const Attention& problem_;
  Vec* scalars_;
};

// Above this a group's rows overflow the caches, and each is fetched just before its use.
constexpr int64_t kCachedFloats = 1 << 18;

// `next` is the group that this thread takes afterwards.
template <Sweep Which>
__attribute__((noinline)) void sweep(const Attention& problem, const ListLanes& lanes, Range nodes,
                                     const LaneGroup& next) {
  constexpr FieldName kGathered = Which == Sweep::senders ? kGrad : kValues;
  const EdgeLists& lists = Which == Sweep::senders ? problem.receivers : problem.senders;
  const bool is_cached = problem.nodes * problem.channels * kLanes <= kCachedFloats;
  for (int32_t node = nodes.begin; node < nodes.end; ++node) {
    if (is_cached) {
      next.prefetch(kGathered, node);
    } else if (node + 1 < nodes.end) {
      const ListLanes::Edges ahead(problem, lists, lanes.topology, node + 1);
      for (int k = 0; k < ahead.count; ++k) {
        lanes.prefetch_scalars(ahead.nodes[k]);
        lanes.group.prefetch(kGathered, ahead.nodes[k]);
      }
    }
    sweep_row<Which>(problem, lanes, node);
  }
}

// `over_nodes(body)` calls body(range) on all nodes, and returns when every call has.
template <class OverNodes>
void attend_group(const Attention& problem, const ListLanes& lanes, const LaneGroup& next,
                  OverNodes over_nodes) {
  over_nodes([&](Range nodes) { lanes.read_scores(nodes); });
  if (!problem.backward)
    return over_nodes([&](Range nodes) { sweep<Sweep::forward>(problem, lanes, nodes, next); });
  over_nodes([&](Range nodes) { sweep<Sweep::receivers>(problem, lanes, nodes, next); });
  over_nodes([&](Range nodes) { sweep<Sweep::senders>(problem, lanes, nodes, next); });
}

// A group's lanes share their edges, so with a topology for each graph, a group is within one.
struct Groups {
  int64_t sharing, per_topology, count;

  explicit Groups(const Attention& problem)
      : sharing(problem.graphs / problem.topologies * problem.heads),
        per_topology(ceil_div(sharing, kLanes)),
        count(problem.topologies * per_topology) {}

  LaneGroup make(const Attention& problem, int64_t index) const {
    const int64_t skipped = index % per_topology * kLanes;
    return LaneGroup(problem, index / per_topology * sharing + skipped, sharing - skipped);
  }

  // Threads take whole groups if those share out evenly, and otherwise split each group's nodes.
  // A node's arithmetic is the same either way.
  int64_t at_once(const Attention& problem, int threads) const {
    const bool is_uneven = count < 4 * threads && count % threads;
    return is_uneven && problem.nodes >= 64 * threads ? 1 : min(count, threads);
  }
};

static int64_t lists_workspace(const Attention& problem, int threads) {
  return Groups(problem).at_once(problem, threads) * problem.nodes * kNodeScalars * kLanes;
}

static void attend_lists(const Attention& problem, int threads) {
  const Groups groups(problem);
  const int64_t parts = groups.at_once(problem, threads);
  const auto run_part = [&](int64_t part, auto over_nodes) {
    Vec* const scalars = (Vec*)problem.workspace + part * problem.nodes * kNodeScalars;
    for_each_group(
        part_of(groups.count, part, parts), [&](int64_t i) { return groups.make(problem, i); },
        [&](const LaneGroup& group, const LaneGroup& next) {
          attend_group(problem, ListLanes(problem, group, scalars), next, over_nodes);
        });
  };
  if (parts == 1 && problem.nodes >= 64 * threads)
    return run_part(0, [&](auto body) { parallel_ranges(problem.nodes, threads, body); });
  parallel_ranges(parts, threads, [&](Range own) {
    for (int64_t part = own.begin; part < own.end; ++part)
      run_part(part, [&](auto body) { body(Range{0, problem.nodes}); });
  });
}

}  // namespace stkernels::STK_ISA
