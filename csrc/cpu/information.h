// Nearest-neighbour information, with candidates in the lanes.
#pragma once

#include "information_line.h"
#include "parallel.h"

namespace stkernels::STK_ISA {

// For each set of four flags, the places of those that are set, and how many they are.
struct SetFlags {
  typedef int32_t Places __attribute__((vector_size(16), aligned(4), may_alias));
  int32_t places[16][4] = {}, counts[16] = {};

  constexpr SetFlags() {
    for (int flags = 0; flags < 16; ++flags)
      for (int place = 0; place < 4; ++place)
        if (flags >> place & 1) places[flags][counts[flags]++] = place;
  }
};

// Appends first + lane for each lane that is set, without a branch. It may write four more.
STK_INLINE int32_t* append_lanes(int32_t* to, int32_t first, Mask mask) {
  static constexpr SetFlags kTable;
  const unsigned flags = lane_flags(mask);
  STK_UNROLL
  for (int lane = 0; lane < kLanes; lane += 4) {
    const unsigned four = flags >> lane & 15;
    *(SetFlags::Places*)to = *(const SetFlags::Places*)kTable.places[four] + (first + lane);
    to += kTable.counts[four];
  }
  return to;
}

// The `Lanes` of information/walk.h.
struct CandidateLanes {
  using Real = Vec;
  using Count = Mask;

  const float* x;
  int64_t stride;
  Vec own;

  STK_INLINE Vec gap(int64_t sample) const { return magnitude(load(x + sample * stride) - own); }
  static STK_INLINE bool any(Mask condition) { return lane_flags(condition); }
  static STK_INLINE Vec larger(Vec a, Vec b) { return at_least(a, b); }
  static STK_INLINE Vec smaller(Vec a, Vec b) { return at_most(a, b); }
  static STK_INLINE void count(Mask& total, Mask condition) { total -= condition; }
};

// The `Order` of information/walk.h. Each extension picks a shell of distances, and buckets that.
class ShellOrder {
 public:
  float* const distances;
  Neighbour* const entries;
  int size = 0, buckets = 0;

  static int64_t bytes(int64_t samples) { return 16 * samples + 64; }

  ShellOrder(char* memory, int64_t samples)
      : distances(reinterpret_cast<float*>(memory)),
        entries(reinterpret_cast<Neighbour*>(memory + 4 * samples)),
        picked_(reinterpret_cast<int32_t*>(memory + 12 * samples)),
        samples_(samples) {}

  // For new distances. Samples are sorted, so what the last one walked is a good first shell.
  void restart() {
    if (walked_) first_shell_ = bucket_of(entries[walked_ - 1].distance) + 2;
    size = buckets = shells_ = walked_ = 0;
  }

  STK_INLINE bool extend(bool wanted, int walked) {
    walked_ = int(max(walked_, walked));
    if (!wanted || buckets == kBuckets) return false;
    add_shell();
    return true;
  }

 private:
  __attribute__((noinline)) void add_shell() {
    const int end =
        int(min(shells_ ? buckets + (2 << min(shells_ - 1, 10)) : first_shell_, kBuckets));
    const Vec low = splat(bucket_floor(buckets)), high = splat(bucket_floor(end));
    int32_t* picked = picked_;
    for (int64_t first = 0; first < samples_; first += kLanes) {
      const Vec distance = load(distances + first);
      picked = append_lanes(picked, int32_t(first), (distance >= low) & (distance < high));
    }
    const int count = int(picked - picked_);

    int lowest = end;
    for (int i = 0; i < count; ++i) {
      const int bucket = bucket_of(distances[picked_[i]]);
      ++places_[bucket], lowest = int(min(lowest, bucket));
    }
    for (int bucket = lowest; bucket < end; ++bucket) {
      const int held = places_[bucket];
      places_[bucket] = size, size += held;
    }
    for (int i = 0; i < count; ++i) {
      const float distance = distances[picked_[i]];
      entries[places_[bucket_of(distance)]++] = {distance, picked_[i]};
    }
    for (int bucket = lowest; bucket < end; ++bucket) places_[bucket] = 0;
    buckets = end, ++shells_;
  }

  int32_t* const picked_;
  const int64_t samples_;
  int first_shell_ = 1, walked_ = 0, shells_ = 0;
  int places_[kBuckets] = {};
};

// The maximum norm from one sample to all. Those within its Theiler window are infinitely far.
inline void measure_distances(const Information& problem, int64_t sample, float* in_yz,
                              float* in_z) {
  const int64_t padded = padded_samples(problem), conditions = problem.conditions;
  const int32_t time = problem.times[sample], window = int32_t(problem.theiler);
  const float* const y = problem.yz;
  for (int64_t first = 0; first < padded; first += kLanes) {
    const Mask apart = (Mask)load(reinterpret_cast<const float*>(problem.times + first)) - time;
    Vec distance = (apart > window) | (apart < -window) ? Vec{} : splat(kInfinity);
    for (const float* z = y + padded; z <= y + conditions * padded; z += padded)
      distance = at_least(distance, magnitude(load(z + first) - z[sample]));
    store(in_z + first, distance);
    store(in_yz + first, at_least(distance, magnitude(load(y + first) - y[sample])));
  }
  for (int64_t i = problem.samples; i < padded; ++i) in_yz[i] = in_z[i] = kInfinity;
}

template <int Slots>
void sum_samples(const Information& problem, Range samples, char* memory, int64_t* sums) {
  const int64_t padded = padded_samples(problem), stride = problem.x_stride;
  ShellOrder in_yz(memory, padded), in_z(memory + ShellOrder::bytes(padded), padded);
  float* const radii = reinterpret_cast<float*>(sums + stride);  // [kLineBlock, stride]
  for (int64_t begin = samples.begin; begin < samples.end; begin += kLineBlock) {
    const int64_t end = min(begin + kLineBlock, samples.end);
    for (int64_t sample = begin; sample < end; ++sample) {
      measure_distances(problem, sample, in_yz.distances, in_z.distances);
      in_yz.restart(), in_z.restart();
      for (int64_t first = 0; first < problem.candidates; first += kLanes) {
        const float* x = problem.x + first;
        const CandidateLanes lanes = {x, stride, load(x + sample * stride)};
        Counts<Mask> counts = {};
        if (problem.columns) {
          const Vec radius = kth_distance<Slots>(lanes, in_yz, int(problem.k));
          store(radii + (sample - begin) * stride + first, radius);
          counts.yz = count_within<CandidateLanes>(in_yz, radius);
        } else {
          counts = count_neighbours<Slots>(lanes, in_yz, in_z, int(problem.k));
        }
        // Counts of 0 for xz and z cancel.
        for (int lane = 0; lane < kLanes; ++lane)
          sums[first + lane] +=
              local_term(problem, counts.xz[lane], counts.yz[lane], counts.z[lane]);
      }
    }
    for (int64_t own = 0; problem.columns && own < problem.candidates; ++own) {
      const float* x = problem.columns + own * problem.samples;
      Range runs[kLineBlock];
      find_runs(problem, {begin, end}, radii + own, stride, runs);
      for (int64_t i = 0; i < end - begin; ++i) {
        const Counts<int> counts =
            count_on_line(problem, x, begin + i, radii[i * stride + own], runs[i]);
        sums[own] += problem.digamma[counts.xz] - problem.digamma[counts.z];
      }
    }
  }
}

inline void information(const Information& problem, int threads) {
  const int64_t orders = 2 * ShellOrder::bytes(padded_samples(problem));
  const auto sum = problem.k <= 5    ? sum_samples<5>
                   : problem.k <= 10 ? sum_samples<10>
                                     : sum_samples<kMaxNeighbours>;
  parallel_ranges(problem.samples, threads, [&](Range samples) {
    char* memory =
        static_cast<char*>(thread_scratch(orders + (8 + 4 * kLineBlock) * problem.x_stride));
    int64_t* sums = reinterpret_cast<int64_t*>(memory + orders);
    for (int64_t i = 0; i < problem.x_stride; ++i) sums[i] = 0;
    sum(problem, samples, memory, sums);
    for (int64_t i = 0; i < problem.candidates; ++i)
      __atomic_fetch_add(problem.sums + i, sums[i], __ATOMIC_RELAXED);
  });
}

}  // namespace stkernels::STK_ISA
