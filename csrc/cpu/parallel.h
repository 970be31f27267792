// Splits tasks over threads, with denormals flushed for as long as they run.
#pragma once

#include "simd.h"

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace stkernels::STK_ISA {

class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kFlush); }
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR: flush to zero, denormals are zero
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t flags) { _mm_setcsr(unsigned(flags)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR: flush to zero
  static uint64_t read() {
    uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  const uint64_t saved_;
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Part `index` of `count` items cut into `parts` whose sizes differ by at most one.
STK_INLINE Range part_of(int64_t count, int64_t index, int64_t parts) {
  return {count * index / parts, count * (index + 1) / parts};
}

// Calls body(range) once per thread. Ranges are fixed, so a thread knows what to prefetch.
template <class Body>
void parallel_ranges(int64_t tasks, int threads, Body body) {
#if defined(_OPENMP)
  // The team keeps its size, since libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads) if (threads > 1 && tasks > 1)
  {
    FlushDenormals flush;
    const Range range = part_of(tasks, omp_get_thread_num(), omp_get_num_threads());
    if (range.size() > 0) body(range);
  }
#else
  FlushDenormals flush;
  if (tasks > 0) body(Range{0, tasks});
#endif
}

}  // namespace stkernels::STK_ISA
