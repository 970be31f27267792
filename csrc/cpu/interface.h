// What the bindings and the per-instruction-set kernels share: plain data and function pointers.
// Nothing here may be an inline function, or the linker would merge its AVX and baseline builds.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../attention/problem.h"
#include "../information/problem.h"

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define STK_BF16  // the compiler knows the instructions
#endif

namespace stkernels {

// Each axis of a matrix is a pair of tensor axes. Holds their sizes, or their strides.
struct Axis {
  int64_t outer, inner;
};

// A group of matrices, given by strides.
struct Operand {
  float* data;
  int64_t group;
  Axis rows, cols;
  bool half;  // `data` really holds bf16, which the strides count
};

// One product of a sum: left [rows, depth] times right [depth, cols].
struct Term {
  Operand left, right;
  Axis depth;
};

// The names and operands are those of stkernels/kernels/epilogues.py.
enum class Epilogue { store, gates, update, update_backward, reset_backward };

constexpr int kMaxTerms = 2;
constexpr int kMaxOperands = 6;

// epilogue(scale * Σ terms + addend_scale * addend, operands), for every group.
// The addend and the operands have unit stride along the inner column axis.
// With `bf16`, all left operands may be halves, as may all right ones, and a stored result.
struct Contraction {
  int64_t groups;
  Axis rows, cols;
  int term_count;
  Term terms[kMaxTerms];
  float scale, addend_scale;
  Operand addend;  // absent when its data is null
  Epilogue epilogue;
  int operand_count;
  Operand operands[kMaxOperands];
  bool bf16;  // the terms may be rounded to it, and the processor can multiply it
};

// Rows of softmax(ReLU(receivers · senders)), or with `grad` the gradient of those scores.
struct Adjacency {
  int64_t rows, nodes, depth;
  float* receivers;  // [rows, depth]
  float* senders;    // [depth, nodes]
  float* grad;       // [rows, nodes], or null
  float* out;        // [rows, nodes]
};

constexpr int kCopyAxes = 6;

struct CopyAxis {
  int64_t size, to, from;  // the last two are strides
};

// to = from, or with `accumulate` to += scale · from. Without `from`, to = scale.
struct Copy {
  CopyAxis axes[kCopyAxes];
  float scale;
  bool accumulate, to_half, from_half;  // as for an Operand
  float *to, *from;
};

// How to treat a mask.
struct AttentionChoice {
  int64_t most_listed_edges;  // with no more than these it is turned into lists; -1 for never
  bool in_bands;              // the lanes hold senders, and not graphs and heads
};

struct LevelWeights {
  float *input, *state, *input_bias, *state_bias, *conv, *conv_bias;
};

// One pass over one level of the pyramid. stkernels/kernels/pyramid.py has the meanings.
struct PyramidLevel {
  int64_t sequences, steps, channels, hidden, segment;
  int64_t kernel, next_steps, first_step, stride;
  int64_t sequence_stride, step_stride;  // of x
  int64_t last_stride;                   // of `last` or `grad_last`
  int64_t part_stride;                   // of `partial_grads`
  float *x, *next, *checkpoints, *last, *grad_last, *grad_next, *grad_x;
  LevelWeights weights;
  // The weights' gradients, summed over each part of the sequences. Parts depend on shapes alone.
  LevelWeights partial_grads;
  float* workspace;
  bool backward;
  bool bf16;  // as for a contraction
};

struct CpuKernels {
  void (*contract)(const Contraction&, int threads);
  void (*adjacency)(const Adjacency&, int threads);
  void (*copy)(const Copy&, int threads);
  void (*attend)(const Attention&, AttentionChoice, int threads);
  // The floats that `attend` needs as its workspace, aligned to a cache line.
  int64_t (*attention_workspace)(const Attention&, AttentionChoice, int threads);
  void (*run_level)(const PyramidLevel&, int threads);
  int64_t (*level_workspace)(const PyramidLevel&, int threads);
  int64_t (*level_parts)(const PyramidLevel&);
  void (*information)(const Information&, int threads);
  // Runs `rounds` of multiply-adds on registers, and returns the floating-point operations done.
  double (*saturate)(int64_t rounds, int threads);
};

namespace avx512 {
extern const CpuKernels kernels;
}
namespace avx2 {
extern const CpuKernels kernels;
}
namespace baseline {
extern const CpuKernels kernels;
}

// This thread's working memory, aligned to a cache line. It is kept between calls, because
// faulting in fresh pages costs more than a small product does.
void* thread_scratch(size_t bytes);

}  // namespace stkernels
