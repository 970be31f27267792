// For code that is built for both CUDA and the CPU.
#pragma once

#include <stdint.h>

// Always inlined, so that no symbol is shared between instruction sets.
#if defined(__CUDACC__)
#define STK_SHARED __device__ __forceinline__
#define STK_LAMBDA
#define STK_UNROLL _Pragma("unroll")
#else
#define STK_SHARED inline __attribute__((always_inline))
#define STK_LAMBDA __attribute__((always_inline))
#define STK_UNROLL _Pragma("GCC unroll 32")
#endif

namespace stkernels {

constexpr float kInfinity = __builtin_huge_valf();

}  // namespace stkernels
