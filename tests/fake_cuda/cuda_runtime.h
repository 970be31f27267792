// Enough of CUDA for the host compiler to build csrc/cuda and run it on CPU memory.
// A block's threads are coroutines that take turns at each shuffle and barrier.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

#include <functional>
#include <vector>

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __expf expf
#define CUDART_VERSION 0

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
inline dim3 gridDim, blockDim, blockIdx, threadIdx;

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

namespace fake {

struct Thread {
  ucontext_t context;
  bool done;
  unsigned members;  // of its latest shuffle
  long shuffles, barriers;
  float offered[2];
  std::vector<char> stack = std::vector<char>(1 << 16);
};

inline Thread block[256];
inline bool votes[3];  // of a barrier, the one before it, and the one after
inline ucontext_t scheduler;
inline std::function<void()> body;

inline void run_thread() {
  body();
  block[threadIdx.x].done = true;
}

// Odd blocks take turns backwards, so that a missing barrier shows whichever way it matters.
inline void run_block() {
  for (unsigned index = 0; index < blockDim.x; ++index) {
    Thread& thread = block[index];
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack.data();
    thread.context.uc_stack.ss_size = thread.stack.size();
    thread.context.uc_link = &scheduler;
    thread.done = false, thread.shuffles = thread.barriers = 0;
    makecontext(&thread.context, run_thread, 0);
  }
  votes[0] = false;
  for (bool running = true; running;) {
    running = false;
    for (unsigned turn = 0; turn < blockDim.x; ++turn) {
      threadIdx = blockIdx.x % 2 ? blockDim.x - 1 - turn : turn;
      if (block[threadIdx.x].done) continue;
      running = true;
      swapcontext(&scheduler, &block[threadIdx.x].context);
    }
  }
}

}  // namespace fake

// Aborts where a card would hang or read garbage.
inline float __shfl_xor_sync(unsigned members, float value, int offset) {
  const unsigned lane = threadIdx.x % 32, partner = lane ^ offset;
  fake::Thread* const warp = fake::block + threadIdx.x - lane;
  fake::Thread& self = warp[lane];
  const long turn = self.shuffles++;
  self.offered[turn % 2] = value, self.members = members;
  swapcontext(&self.context, &fake::scheduler);
  if (!(members >> lane & members >> partner & 1)) abort();
  for (int other = 0; other < 32; ++other) {
    const fake::Thread& thread = warp[other];
    if (members >> other & 1 && (thread.shuffles <= turn || thread.members != members)) abort();
  }
  return warp[partner].offered[turn % 2];
}

// Aborts unless every thread of the block has come to the same number of barriers.
inline bool __syncthreads_or(bool vote) {
  fake::Thread& self = fake::block[threadIdx.x];
  const long turn = self.barriers++;
  fake::votes[turn % 3] |= vote, fake::votes[(turn + 1) % 3] = false;
  swapcontext(&self.context, &fake::scheduler);
  if (fake::block[(threadIdx.x + 1) % blockDim.x].barriers <= turn) abort();
  return fake::votes[turn % 3];
}

inline void __syncthreads() { __syncthreads_or(false); }

template <class Integer>
Integer atomicAdd(Integer* to, Integer value) {
  return (*to += value) - value;
}

template <class First, class Second>
cudaError_t cudaLaunchKernel(void (*kernel)(First, Second), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  if (grid.x == 0 || block.x > 256) return cudaErrorInvalidConfiguration;
  fake::body = [&] { kernel(*(First*)arguments[0], *(Second*)arguments[1]); };
  gridDim = grid, blockDim = block;
  for (blockIdx = 0; blockIdx.x < grid.x; ++blockIdx.x) fake::run_block();
  return cudaSuccess;
}
