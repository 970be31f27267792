// Graph attention over edge lists, one node at a time: the body of the CUDA and the CPU kernels.
//
// A lane is one (graph, head). `Lanes` is a vector of them on a CPU, and a single one in CUDA:
//   Real, kChunk, exp(x), key, topology
//   get(scalar, node), set(scalar, node, x), write(field, node, x)
//   dots(own, node, others, chunk, out)     out[k] = own[node] · others[chunk.nodes[k]]
//   add_rows(to, node, from, chunk, weights, scale, bias)
//       to[node] += Σₖ weights[k] · from[chunk.nodes[k]]; a first chunk starts from 0, and a last
//       one is then scaled and gets the bias
//
// Every sum is gathered by the node that owns it, so no two threads write to one place.
#pragma once

#include "edge.h"

// In CUDA a chunk's arrays stay in registers only if their loops are unrolled.
#if defined(__CUDACC__)
#define STK_FOR_EDGES(k, chunk, limit) \
  _Pragma("unroll") for (int k = 0; k < limit; ++k) if (k < chunk.count)
#else
#define STK_FOR_EDGES(k, chunk, limit) for (int k = 0; k < chunk.count; ++k)
#endif

namespace stkernels {

// Walks a node's neighbours, `Size` at a time. A node without any has one empty chunk.
template <int Size>
struct Chunk {
  const int32_t *nodes, *end;
  int count;
  bool first, last;

  STK_SHARED Chunk(const Attention& problem, const EdgeLists& lists, int64_t topology,
                   int32_t node) {
    const int64_t* span = lists.spans + 2 * (topology * problem.nodes + node);
    nodes = lists.neighbours + span[0], end = lists.neighbours + span[1], first = true;
    measure();
  }
  STK_SHARED bool advance() {
    if (last) return false;
    nodes += Size, first = false;
    measure();
    return true;
  }

 private:
  STK_SHARED void measure() {
    last = end - nodes <= Size;
    count = last ? int(end - nodes) : Size;
  }
};

// Duplicate edges are adjacent in both directions, so both count them alike.
struct Repeats {
  int32_t previous;
  uint32_t count;

  STK_SHARED uint32_t of(int32_t neighbour) {
    count = neighbour == previous ? count + 1 : 0;
    previous = neighbour;
    return count;
  }
};

template <class Lanes, class Real = typename Lanes::Real>
STK_SHARED Real row_shift(const Attention& problem, const Lanes& lanes, Real receiver_score,
                          Chunk<Lanes::kChunk> chunk) {
  Real largest = Real{} - kInfinity;
  for (const int32_t* sender = chunk.nodes; sender < chunk.end; ++sender) {
    const Real logit = leaky_relu(receiver_score + lanes.get(kSender, *sender), problem.slope);
    largest = logit > largest ? logit : largest;
  }
  return largest;
}

template <class Lanes, class Real = typename Lanes::Real>
STK_SHARED void aggregate_row(const Attention& problem, const Lanes& lanes, int32_t node) {
  Chunk<Lanes::kChunk> chunk(problem, problem.senders, lanes.topology, node);
  const Real own = lanes.get(kReceiver, node), shift = row_shift(problem, lanes, own, chunk);
  Real total = {};
  Repeats repeats = {-1, 0};
  do {
    Real weights[Lanes::kChunk], sum = {};
    STK_FOR_EDGES(k, chunk, Lanes::kChunk) {
      const int32_t sender = chunk.nodes[k];
      weights[k] = Lanes::exp(leaky_relu(own + lanes.get(kSender, sender), problem.slope) - shift);
      sum += weights[k];
      if (problem.drop_below) {
        const uint32_t edge = edge_number(problem, node, sender, repeats.of(sender));
        weights[k] = unless_dropped(problem, lanes.key, edge, weights[k]);
      }
    }
    total += sum;
    const Real scale = inverse_of(total) * problem.keep_scale;
    lanes.add_rows(kOut, node, kValues, chunk, weights, scale,
                   problem.fields[kBias].data != nullptr);
  } while (chunk.advance());
}

// The first backward sweep.
template <class Lanes, class Real = typename Lanes::Real>
STK_SHARED void differentiate_receiver(const Attention& problem, const Lanes& lanes, int32_t node) {
  Chunk<Lanes::kChunk> chunk(problem, problem.senders, lanes.topology, node);
  const Real own = lanes.get(kReceiver, node), shift = row_shift(problem, lanes, own, chunk);
  RowSums<Real> sums = {};
  Repeats repeats = {-1, 0};
  do {
    Real dots[Lanes::kChunk];
    lanes.dots(kGrad, node, kValues, chunk, dots);
    STK_FOR_EDGES(k, chunk, Lanes::kChunk) {
      const int32_t sender = chunk.nodes[k];
      const Real score = own + lanes.get(kSender, sender);
      Real dot = dots[k];
      if (problem.drop_below) {
        const uint32_t edge = edge_number(problem, node, sender, repeats.of(sender));
        dot = unless_dropped(problem, lanes.key, edge, dot);
      }
      sums.add(score, Lanes::exp(leaky_relu(score, problem.slope) - shift), dot);
    }
  } while (chunk.advance());
  lanes.set(kShift, node, shift);
  lanes.set(kInverseTotal, node, sums.inverse_total());
  lanes.set(kMeanDot, node, sums.mean_dot());
  lanes.write(kGradReceiver, node, sums.receiver_gradient(problem));
}

// The second. Its dots have the same bits as the first's, so a saturated row cancels exactly.
template <class Lanes, class Real = typename Lanes::Real>
STK_SHARED void differentiate_sender(const Attention& problem, const Lanes& lanes, int32_t node) {
  Chunk<Lanes::kChunk> chunk(problem, problem.receivers, lanes.topology, node);
  const Real own = lanes.get(kSender, node);
  Real gradient = {};
  Repeats repeats = {-1, 0};
  do {
    Real dots[Lanes::kChunk], weights[Lanes::kChunk];
    lanes.dots(kValues, node, kGrad, chunk, dots);
    STK_FOR_EDGES(k, chunk, Lanes::kChunk) {
      const int32_t receiver = chunk.nodes[k];
      const Real score = lanes.get(kReceiver, receiver) + own;
      const Real logit = leaky_relu(score, problem.slope) - lanes.get(kShift, receiver);
      const Real weight = Lanes::exp(logit) * lanes.get(kInverseTotal, receiver);
      Real dot = dots[k];
      weights[k] = weight;
      if (problem.drop_below) {
        const uint32_t edge = edge_number(problem, receiver, node, repeats.of(receiver));
        dot = unless_dropped(problem, lanes.key, edge, dot);
        weights[k] = unless_dropped(problem, lanes.key, edge, weight);
      }
      gradient += score_gradient(score, problem.slope, weight, dot, lanes.get(kMeanDot, receiver));
    }
    lanes.add_rows(kGradValues, node, kGrad, chunk, weights, Real{} + problem.keep_scale, false);
  } while (chunk.advance());
  lanes.write(kGradSender, node, gradient * problem.keep_scale);
}

enum class Sweep { forward, receivers, senders };

template <Sweep Which, class Lanes>
STK_SHARED void sweep_row(const Attention& problem, const Lanes& lanes, int32_t node) {
  if constexpr (Which == Sweep::forward) aggregate_row(problem, lanes, node);
  if constexpr (Which == Sweep::receivers) differentiate_receiver(problem, lanes, node);
  if constexpr (Which == Sweep::senders) differentiate_sender(problem, lanes, node);
}

}  // namespace stkernels
