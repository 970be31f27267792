// Built once per instruction set, each time into its own namespace. Keep std:: templates and
// pybind11 out of this file and its headers: the linker would merge their builds.
#include "adjacency.h"
#include "attention.h"
#include "contract.h"
#include "copy.h"
#include "information.h"
#include "pyramid.h"

namespace stkernels::STK_ISA {

// The arithmetic ceiling that the benchmarks measure against.
static double saturate(int64_t rounds, int threads) {
  constexpr int kChains = kTileRows * kTileVectors;
  parallel_ranges(threads, threads, [&](Range tasks) {
    volatile float opaque = 0.5f;
    const Vec factor = splat(opaque);
    Vec chains[kChains];
    STK_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = splat(opaque);
    for (int64_t round = 0; round < rounds * tasks.size(); ++round) {
      STK_UNROLL
      for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + factor;
    }
    STK_UNROLL
    for (int i = 0; i < kChains; ++i) opaque = sum_lanes(chains[i]);
  });
  return 2.0 * kLanes * kChains * rounds * threads;
}

const CpuKernels kernels = {
    contract,  adjacency,       copy,        attend,      attention_workspace,
    run_level, level_workspace, level_parts, information, saturate};

}  // namespace stkernels::STK_ISA
