// Rows of the adaptive adjacency, softmax(ReLU(scores)), and the gradient of their scores.
// A few whole rows are scored and normalised while they are in cache.
#pragma once

#include "quads.h"
#include "small.h"

namespace stkernels::STK_ISA {

// Turns a row of scores into weights or, given the weights' gradient, into the scores' gradient.
template <bool Backward>
void relu_softmax(float* row, const float* grad, int64_t nodes) {
  Vec peak = {};
  for_each_bunch(row, nodes, [&](int64_t, int, auto& scores) STK_LAMBDA {
    Vec top = {};
    for (const Vec& score : scores) top = at_least(top, score);
    peak = at_least(peak, top);
  });
  const float largest = max_lane(peak);

  // Most weights of a row are equal, so float32 rounding would add up instead of cancelling.
  constexpr int64_t kSpan = 32 * kLanes;
  double sum = 0, weighted_grad = 0;
  for (int64_t start = 0; start < nodes; start += kSpan) {
    Vec sums = {}, weighted = {};
    const auto weigh = [&](int64_t j, int lanes, auto& scores) STK_LAMBDA {
      constexpr int N = sizeof(scores) / sizeof(Vec);
      Vec weights[N];
      STK_EACH(i, N) weights[i] = at_least(scores[i], Vec{}) - largest;
      exp(weights);
      STK_EACH(i, N) {
        const int64_t at = start + j + i * kLanes;
        Vec weight = lanes == kLanes ? weights[i] : first_lanes(lanes) ? weights[i] : Vec{};
        sums += weight;
        if (Backward) {
          weighted += weight * load(grad + at, lanes);
          weight = scores[i] <= Vec{} ? Vec{} : weight;
        }
        store(row + at, weight, lanes);
      }
    };
    for_each_bunch(row + start, min(kSpan, nodes - start), weigh);
    sum += sum_lanes(sums);
    weighted_grad += sum_lanes(weighted);
  }

  const float inverse = float(1 / sum), mean_grad = float(weighted_grad / sum);
  for_each_vector(nodes, [&](int64_t j, int lanes) STK_LAMBDA {
    const Vec weight = load(row + j, lanes) * inverse;
    store(row + j, Backward ? weight * (load(grad + j, lanes) - mean_grad) : weight, lanes);
  });
}

inline void adjacency(const Adjacency& problem, int threads) {
  const int64_t nodes = problem.nodes, depth = problem.depth;
  if (!problem.rows) return;
  const Contraction scores =
      plain_product(1, problem.rows, depth, nodes, {problem.receivers, 0, {0, depth}, {0, 1}},
                    {problem.senders, 0, {0, nodes}, {0, 1}}, {problem.out, 0, {0, nodes}, {0, 1}});
  const Strips strips(scores.rows);
  parallel_ranges(strips.count(), problem.rows * nodes < 10000 ? 1 : threads, [&](Range tasks) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const Run rows = strips.at(task);
      for (Run cols = {}; cols.start < nodes; cols.start += cols.size) {
        cols.size = panel_width(nodes - cols.start);
        sum_small<float, float>(scores, 0, rows, cols, nullptr);
      }
      for (int64_t row = rows.start; row < rows.start + rows.size; ++row) {
        if (problem.grad)
          relu_softmax<true>(problem.out + row * nodes, problem.grad + row * nodes, nodes);
        else
          relu_softmax<false>(problem.out + row * nodes, nullptr, nodes);
      }
    }
  });
}

}  // namespace stkernels::STK_ISA
