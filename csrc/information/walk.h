// One sample's neighbour counts: the body of the CUDA and the CPU kernels.
//
// A sample's neighbours in Z, and in (Y, Z), are the same for all candidates. Adding a candidate's
// axis can only move a neighbour further away, so a walk outwards in either order may stop at the
// radius. The orders are by bucket and not exact, and are made only as far as a walk asks.
//
// `Lanes` is a vector of candidates on a CPU, and a single one in CUDA:
//   Real, Count, gap(sample), any(condition), larger(a, b), smaller(a, b), count(total, condition)
// An `Order` has:
//   entries, size            the neighbours in all buckets below `buckets`, by bucket
//   extend(wanted, walked)   adds buckets; false if there are no more, or if nobody wants any
#pragma once

#include <string.h>

#include "../shared.h"
#include "problem.h"

namespace stkernels {

struct alignas(8) Neighbour {
  float distance;
  int32_t sample;
};

// A bucket is a distance's exponent and three more bits, so the data's scale does not matter.
constexpr int kBucketShift = 20;
constexpr int kBuckets = 0x7f800000 >> kBucketShift;  // infinity, for a sample left out, is beyond

STK_SHARED int bucket_of(float distance) {
  int32_t bits;
  memcpy(&bits, &distance, 4);
  return bits >> kBucketShift;
}

STK_SHARED float bucket_floor(int bucket) {
  const int32_t bits = bucket << kBucketShift;
  float floor;
  memcpy(&floor, &bits, 4);
  return floor;
}

// Visits every neighbour that is nearer than `radius`, and a few more. The radius may shrink.
template <class Lanes, class Order, class Visit>
STK_SHARED void walk(Order& order, const typename Lanes::Real& radius, Visit visit) {
  int at = 0;
  do {
    const Neighbour* const entries = order.entries;
    const int size = order.size;
    while (at < size && Lanes::any(radius > bucket_floor(bucket_of(entries[at].distance)))) {
      if (at + 4 > size) {
        visit(entries[at++]);
        continue;
      }
      STK_UNROLL
      for (int i = 0; i < 4; ++i) visit(entries[at + i]);
      at += 4;
    }
  } while (order.extend(Lanes::any(radius > bucket_floor(order.buckets)), at));
}

// The distance to the k-th neighbour in the joint space. Up to 16 slots stay in registers.
template <int Slots, class Lanes, class Order>
STK_SHARED typename Lanes::Real kth_distance(const Lanes& lanes, Order& in_yz, int k) {
  using Real = typename Lanes::Real;
  constexpr bool kIsSmall = Slots <= 16;
  // Sorted, largest first. Slots past the k-th hold 0, and so never take a distance.
  Real nearest[Slots];
  STK_UNROLL
  for (int i = 0; i < (kIsSmall ? Slots : k); ++i) nearest[i] = Real{} + (i < k ? kInfinity : 0);
  walk<Lanes>(in_yz, nearest[0], [&](Neighbour other) STK_LAMBDA {
    const Real distance = Lanes::larger(lanes.gap(other.sample), other.distance - Real{});
    if (!kIsSmall && !Lanes::any(distance < nearest[0])) return;
    const int last = (kIsSmall ? Slots : k) - 1;
    STK_UNROLL
    for (int i = 0; i < last; ++i)
      nearest[i] = Lanes::smaller(nearest[i], Lanes::larger(nearest[i + 1], distance));
    nearest[last] = Lanes::smaller(nearest[last], distance);
  });
  return nearest[0];
}

template <class Lanes, class Order>
STK_SHARED typename Lanes::Count count_within(Order& order, const typename Lanes::Real& radius) {
  typename Lanes::Count count = {};
  walk<Lanes>(order, radius,
              [&](Neighbour other) STK_LAMBDA { Lanes::count(count, other.distance < radius); });
  return count;
}

template <class Count>
struct Counts {
  Count xz, yz, z;
};

template <int Slots, class Lanes, class Order>
STK_SHARED Counts<typename Lanes::Count> count_neighbours(const Lanes& lanes, Order& in_yz,
                                                          Order& in_z, int k) {
  using Real = typename Lanes::Real;
  const Real radius = kth_distance<Slots>(lanes, in_yz, k);
  Counts<typename Lanes::Count> counts = {};
  counts.yz = count_within<Lanes>(in_yz, radius);
  walk<Lanes>(in_z, radius, [&](Neighbour other) STK_LAMBDA {
    const auto is_near = other.distance < radius;
    Lanes::count(counts.z, is_near);
    Lanes::count(counts.xz, is_near & (lanes.gap(other.sample) < radius));
  });
  return counts;
}

// ψ(n_xz + 1) + ψ(n_yz + 1) − ψ(n_z + 1). Without conditions the caller adds the last term.
STK_SHARED int64_t local_term(const Information& problem, int xz, int yz, int z) {
  return problem.digamma[xz] + problem.digamma[yz] - (problem.conditions ? problem.digamma[z] : 0);
}

STK_SHARED int64_t padded_samples(const Information& problem) {
  return (problem.samples + 15) / 16 * 16;
}

}  // namespace stkernels
