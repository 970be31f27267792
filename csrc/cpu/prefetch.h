// A queue of addresses that the matrix tile prefetches between its multiply-adds.
// Per-node weights and saved state come from main memory and are used once, so without it
// arithmetic and memory would take turns. A burst would stall on the core's miss buffers.
#pragma once

#include "parallel.h"

namespace stkernels::STK_ISA {

class PrefetchQueue {
 public:
  void clear() { size_ = next_ = 0; }

  // Queues `rows` of `width` adjacent values. What does not fit is left to the hardware.
  template <class T>
  STK_INLINE void add(const T* data, int64_t stride, Range rows, int64_t width) {
    constexpr int kRun = kRunBytes / sizeof(T);
    data += rows.begin * stride;
    int64_t count = rows.size();
    if (count > 0 && (stride == width || stride == 0)) {
      width += (count - 1) * stride;
      count = 1;
    }
    const int64_t runs_per_row = min(ceil_div(width, kRun), kCapacity - size_);
    int size = size_;
    for (int64_t row = 0; row < count && size + runs_per_row <= kCapacity; ++row, data += stride)
      for (int64_t run = 0; run < runs_per_row; ++run)
        runs_[size++] = (const char*)(data + run * kRun);
    size_ = size;
  }

  // Sets the pace at which `calls` of step() empty the queue.
  void spread_over(int64_t calls) { pace_ = int(ceil_div(size_, max(calls, 1))); }

  STK_INLINE void step() {
    const int end = int(min(next_ + pace_, size_));
    for (int run = next_; run < end; ++run) {
      STK_UNROLL
      for (int line = 0; line < kRunBytes; line += 64) __builtin_prefetch(runs_[run] + line, 0, 2);
    }
    next_ = end;
  }

 private:
  static constexpr int kRunBytes = 256;  // four cache lines
  static constexpr int kCapacity = 2048;
  int size_, next_, pace_;
  const char* runs_[kCapacity];
};

}  // namespace stkernels::STK_ISA
