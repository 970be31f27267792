// Nearest-neighbour information. A block takes one sample at a time. Its threads order that
// sample's neighbours together, and then each walks the orders for its own candidate, so a
// neighbour's row is one coalesced read.
#include <cuda_runtime.h>

#include "../information/walk.h"
#include "device.h"
#include "interface.h"

namespace stkernels::cuda {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kFirstShell = 256;  // neighbours

// The `Lanes` of information/walk.h.
struct Candidate {
  using Real = float;
  using Count = int;

  const float* x;
  int64_t stride;
  float own;

  STK_SHARED float gap(int64_t sample) const { return fabsf(x[sample * stride] - own); }
  static STK_SHARED bool any(bool condition) { return condition; }
  static STK_SHARED float larger(float a, float b) { return fmaxf(a, b); }
  static STK_SHARED float smaller(float a, float b) { return fminf(a, b); }
  static STK_SHARED void count(int& total, bool condition) { total += condition; }
};

// The `Order` of information/walk.h. Every thread of the block makes the same calls, and holds the
// same `size` and `buckets`. The order within a bucket varies from run to run, but no count does.
class BlockOrder {
 public:
  Neighbour* const entries;
  int size = 0, buckets = 0;

  // `places` has kBuckets + 1 integers, and `totals` one for each thread; both are shared.
  STK_SHARED BlockOrder(const Information& problem, int sample, int first_axis, Neighbour* memory,
                        int* places, int* totals)
      : entries(memory),
        problem_(problem),
        sample_(sample),
        first_axis_(first_axis),
        places_(places) {
    for (int bucket = threadIdx.x; bucket <= kBuckets; bucket += blockDim.x) places[bucket] = 0;
    __syncthreads();
    for (int other = threadIdx.x; other < problem.samples; other += blockDim.x)
      atomicAdd(places + bucket_of(distance_to(other)), 1);
    __syncthreads();
    // Counts become each bucket's first place. A thread sums a run of buckets.
    const int run = kBuckets / blockDim.x + 1, begin = threadIdx.x * run;
    const int end = begin + run < kBuckets + 1 ? begin + run : kBuckets + 1;
    int total = 0;
    for (int bucket = begin; bucket < end; ++bucket) total += places[bucket];
    totals[threadIdx.x] = total;
    __syncthreads();
    int place = 0;
    if (begin < end)
      for (unsigned thread = 0; thread < threadIdx.x; ++thread) place += totals[thread];
    for (int bucket = begin; bucket < end; ++bucket) {
      const int held = places[bucket];
      places[bucket] = place, place += held;
    }
    __syncthreads();
  }

  STK_SHARED bool extend(bool wanted, int) {
    if (!__syncthreads_or(wanted) || buckets == kBuckets) return false;
    // The fewest buckets that triple the order. Those from `buckets` on still hold first places.
    int end = buckets + 1;
    for (int most = kBuckets; end < most;) {
      const int middle = (end + most) / 2;
      if (places_[middle] < 3 * size + kFirstShell)
        end = middle + 1;
      else
        most = middle;
    }
    size = places_[end];
    __syncthreads();
    for (int other = threadIdx.x; other < problem_.samples; other += blockDim.x) {
      const float distance = distance_to(other);
      const int bucket = bucket_of(distance);
      if (bucket >= buckets && bucket < end)
        entries[atomicAdd(places_ + bucket, 1)] = {distance, other};
    }
    buckets = end;
    __syncthreads();
    return true;
  }

 private:
  STK_SHARED float distance_to(int other) const {
    const int64_t padded = padded_samples(problem_);
    const int apart = abs(problem_.times[other] - problem_.times[sample_]);
    float distance = apart > problem_.theiler ? 0 : kInfinity;
    for (int axis = first_axis_; axis <= problem_.conditions; ++axis) {
      const float* values = problem_.yz + axis * padded;
      distance = fmaxf(distance, fabsf(values[other] - values[sample_]));
    }
    return distance;
  }

  const Information& problem_;
  const int sample_, first_axis_;
  int* const places_;
};

// The grid is [groups of candidates, blocks for each], along one axis. Left to choose how many
// blocks share a multiprocessor, ptxas spills in order to fit eight.
template <int Slots>
__global__ void __launch_bounds__(kMaxThreads, 4)
    information_kernel(Information problem, int groups) {
  __shared__ int places[2][kBuckets + 1], totals[kMaxThreads];
  const int64_t own = int64_t(blockIdx.x % groups) * blockDim.x + threadIdx.x;
  // Spare threads repeat the last candidate, because they must reach every barrier.
  const float* x = problem.x + (own < problem.candidates ? own : problem.candidates - 1);
  Neighbour* memory = static_cast<Neighbour*>(problem.workspace) + 2 * problem.samples * blockIdx.x;
  int64_t sum = 0;
  for (int sample = blockIdx.x / groups; sample < problem.samples; sample += gridDim.x / groups) {
    BlockOrder in_yz(problem, sample, 0, memory, places[0], totals);
    BlockOrder in_z(problem, sample, 1, memory + problem.samples, places[1], totals);
    const Candidate candidate = {x, problem.x_stride, x[sample * problem.x_stride]};
    const Counts<int> counts = count_neighbours<Slots>(candidate, in_yz, in_z, int(problem.k));
    sum += local_term(problem, counts.xz, counts.yz, counts.z);
  }
  if (own < problem.candidates)
    atomicAdd(reinterpret_cast<unsigned long long*>(problem.sums + own), (unsigned long long)sum);
}

struct Grid {
  int threads, groups, blocks;

  explicit Grid(const Information& problem) {
    groups = int((problem.candidates + kMaxThreads - 1) / kMaxThreads);
    // At least four warps, which share the ordering even when there are few candidates.
    const int warps = int(((problem.candidates + groups - 1) / groups + 31) / 32);
    threads = 32 * (warps < 4 ? 4 : warps);
    // Enough to fill a card, within 256 MiB of orders.
    const int64_t affordable = (int64_t(1) << 24) / problem.samples;
    const int64_t each = (affordable < 1024 ? affordable : 1024) / groups;
    blocks = groups * int(each < 1 ? 1 : each < problem.samples ? each : problem.samples);
  }
};

}  // namespace

int64_t information_workspace(const Information& problem) {
  return 4 * problem.samples * Grid(problem).blocks;
}

const char* information(const Information& given, int device, void* stream) {
  Information problem = given;
  Grid grid(problem);
  const auto kernel = problem.k <= 5    ? information_kernel<5>
                      : problem.k <= 10 ? information_kernel<10>
                                        : information_kernel<kMaxNeighbours>;
  void* arguments[] = {&problem, &grid.groups};
  return on_device(device, [&] {
    return cudaLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), arguments, 0,
                            static_cast<cudaStream_t>(stream));
  });
}

}  // namespace stkernels::cuda
