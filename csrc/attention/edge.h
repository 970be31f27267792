// The arithmetic of an edge. `Real` and `Bits` are scalars in CUDA, and vectors on a CPU.
#pragma once

#include "../shared.h"
#include "problem.h"

namespace stkernels {

template <class Real>
STK_SHARED Real leaky_relu(Real score, float slope) {
#if defined(__CUDA_ARCH__)
  // Not fused with what follows, so that a row's largest logit less itself is exactly 0.
  return score > 0.0f ? score : __fmul_rn(score, slope);
#else
  return score > 0.0f ? score : score * slope;
#endif
}

// The softmax denominator is 0 only for a row without edges, whose output is 0. A row that has
// edges but no finite maximum logit has a NaN denominator, as in torch.softmax.
template <class Real>
STK_SHARED Real inverse_of(Real total) {
  return total == 0.0f ? Real{} : 1.0f / total;
}

// Dropout's draws, as in stkernels/kernels/attention_dropout.py.
template <class Bits>
STK_SHARED Bits scramble(Bits x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

// `stream` is graph · heads + head.
template <class Bits>
STK_SHARED Bits stream_key(const Attention& problem, Bits stream) {
  return problem.drop_below ? scramble(scramble(stream) ^ uint32_t(*problem.seed)) : Bits{};
}

// `repeat` tells duplicate edges apart.
STK_SHARED uint32_t edge_number(const Attention& problem, uint32_t receiver, uint32_t sender,
                                uint32_t repeat) {
  const uint32_t stride = uint32_t(problem.nodes) | 1;
  return (repeat * stride + receiver) * stride + sender;
}

template <class Real, class Bits, class Edge>
STK_SHARED Real unless_dropped(const Attention& problem, Bits key, Edge edge, Real x) {
  return scramble(key ^ (edge * 0x61c88647u)) >> 8 < problem.drop_below ? Real{} : x;
}

// A receiver's sums of its weights e and of e · dot, where dot = grad[receiver] · values[sender],
// on each side of the LeakyReLU's bend.
template <class Real>
struct RowSums {
  Real above, below, dots_above, dots_below;

  STK_SHARED void add(Real score, Real weight, Real dot) {
    const Real weight_above = score > 0.0f ? weight : Real{}, weight_below = weight - weight_above;
    above += weight_above, below += weight_below;
    dots_above += weight_above * dot, dots_below += weight_below * dot;
  }
  STK_SHARED Real inverse_total() const { return inverse_of(above + below); }
  STK_SHARED Real mean_dot() const { return (dots_above + dots_below) * inverse_total(); }

  // The gradients of a row's logits sum to 0, so only the bend lets the receiver's score matter.
  // In this form its gradient is exactly 0 when all edges are on one side.
  STK_SHARED Real receiver_gradient(const Attention& problem) const {
    const Real inverse = inverse_total();
    return (dots_above * (below * inverse) - dots_below * (above * inverse)) * inverse *
           ((1.0f - problem.slope) * problem.keep_scale);
  }
};

// An edge's share of its sender's gradient, before dropout's scale.
template <class Real>
STK_SHARED Real score_gradient(Real score, float slope, Real weight, Real dot, Real mean_dot) {
  const Real gradient = weight * (dot - mean_dot);
  return score > 0.0f ? gradient : gradient * slope;
}

}  // namespace stkernels
