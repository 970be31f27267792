// Counts for a single condition. The samples are sorted by it, so a sample's neighbours in Z are a
// run of rows. With many samples such runs are long, and reading them in place beats a walk.
#pragma once

#include "../information/walk.h"
#include "parallel.h"
#include "quads.h"

namespace stkernels::STK_ISA {

STK_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// Converts integers in [0, 2²³) to floats, as the mantissa of 2²³. GCC 8 has no conversion builtin.
STK_INLINE Vec convert_counts(Mask counts) { return (Vec)(counts | 0x4b000000) - 0x1p23f; }

// A block of samples shares each candidate's rows while they are in L1.
constexpr int kLineBlock = 32;

// For each sample of a block, how many rows lie before its run, and before its run's end. The
// searches take each step together, because one alone waits on its own loads.
inline void find_runs(const Information& problem, Range block, const float* radii, int64_t stride,
                      Range* runs) {
  const float* z = problem.yz + padded_samples(problem);
  for (int64_t i = 0; i < block.size(); ++i) runs[i] = {0, 0};
  for (int64_t left = problem.samples; left > 0;) {
    const int64_t step = max(left / 2, 1);
    for (int64_t i = 0; i < block.size(); ++i) {
      const float own = z[block.begin + i], radius = radii[i * stride];
      runs[i].begin += -int64_t(own - z[runs[i].begin + step - 1] >= radius) & step;
      runs[i].end += -int64_t(z[runs[i].end + step - 1] - own < radius) & step;
    }
    left -= step;
  }
}

// n_xz and n_z of one sample and one candidate, whose values are `x`.
STK_INLINE Counts<int> count_on_line(const Information& problem, const float* x, int64_t sample,
                                     float radius, Range run) {
  if (!(radius > 0)) return {};
  const int64_t samples = problem.samples, begin = run.begin, end = run.end;
  const Vec own = splat(x[sample]);
  Mask near[2] = {};
  int64_t row = begin;
  for (; row + 2 * kLanes <= end; row += 2 * kLanes) {
    STK_EACH(i, 2) near[i] -= magnitude(load(x + row + i * kLanes) - own) < radius;
  }
  for_each_vector(end - row, [&](int64_t i, int lanes) STK_LAMBDA {
    near[0] -= (magnitude(load(x + row + i, lanes) - own) < radius) & first_lanes(lanes);
  });
  Counts<int> counts = {int(sum_lanes(convert_counts(near[0] + near[1]))), 0, int(end - begin)};

  // Take back the sample itself, and the rest of its Theiler window.
  const int64_t time = problem.times[sample], last = min(time + problem.theiler, samples - 1);
  for (int64_t t = max(time - problem.theiler, 0); t <= last; ++t) {
    const int64_t other = problem.places[t];
    if (other >= begin && other < end)
      counts.z -= 1, counts.xz -= __builtin_fabsf(x[other] - x[sample]) < radius;
  }
  return counts;
}

}  // namespace stkernels::STK_ISA
