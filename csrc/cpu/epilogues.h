// What becomes of a finished sum while it is still in L1.
// stkernels/kernels/epilogues.py defines each of these, and the order of its operands.
#pragma once

#include "runs.h"

namespace stkernels::STK_ISA {

// One vector's place in each operand.
template <class T>
struct PlaceIn {
  T* const* rows;
  int64_t offset;
  int lanes;
  int64_t outer_col;
  STK_INLINE Vec get(int operand) const { return load(rows[operand] + offset, lanes); }
  STK_INLINE void set(int operand, Vec v) const { store(rows[operand] + offset, v, lanes); }
};

using Place = PlaceIn<float>;

struct Store {
  enum { kOut, kOperands };
  template <class T>
  static STK_INLINE void apply(Vec value, PlaceIn<T> at) {
    at.set(kOut, value);
  }
};

struct Gates {
  enum { kState, kGates, kGatedState, kOperands };
  static STK_INLINE void apply(Vec value, Place at) {
    const Vec gate = sigmoid(value);
    at.set(kGates, gate);
    if (at.outer_col == 0) at.set(kGatedState, gate * at.get(kState));
  }
};

struct Update {
  enum { kState, kKeep, kCandidate, kNewState, kOperands };
  static STK_INLINE void apply(Vec value, Place at) {
    const Vec candidate = tanh(value), keep = at.get(kKeep), state = at.get(kState);
    at.set(kCandidate, candidate);
    at.set(kNewState, keep * state + (1.0f - keep) * candidate);
  }
};

struct UpdateBackward {
  enum { kState, kKeep, kCandidate, kCarry, kGradKeep, kGradCandidate, kOperands };
  static STK_INLINE void apply(Vec value, Place at) {
    const Vec state = at.get(kState), keep = at.get(kKeep), candidate = at.get(kCandidate);
    const Vec grad = value + at.get(kCarry);
    const Vec replaced = grad * (1.0f - keep);
    at.set(kCarry, grad * keep);
    at.set(kGradKeep, replaced * keep * (state - candidate));
    at.set(kGradCandidate, replaced * (1.0f - candidate * candidate));
  }
};

struct ResetBackward {
  enum { kState, kReset, kCarry, kGradReset, kOperands };
  static STK_INLINE void apply(Vec value, Place at) {
    const Vec state = at.get(kState), reset = at.get(kReset), passed = value * reset;
    at.set(kCarry, at.get(kCarry) + passed);
    at.set(kGradReset, passed * state * (1.0f - reset));
  }
};

template <class Hook, class T = float>
__attribute__((noinline)) void finish_with(const Contraction& problem, int64_t group,
                                           const Run& rows, Range all_cols, const float* sums) {
  const float scale = problem.scale, addend_scale = problem.addend_scale;
  const int height = rows.size;
  for_each_run(problem.cols, all_cols, [&](const Run& cols, int place) STK_LAMBDA {
    T* operands[Hook::kOperands];
    for (int i = 0; i < Hook::kOperands; ++i)
      operands[i] = address<T>(problem.operands[i], group, rows, cols);
    const float* addend =
        problem.addend.data ? address(problem.addend, group, rows, cols) : nullptr;
    for (int r = 0; r < height; ++r) {
      for_each_vector(cols.size, [&](int64_t offset, int lanes) STK_LAMBDA {
        Vec value = scale * load(sums + r * kSumStride + place + offset);
        if (addend) value += addend_scale * load(addend + offset, lanes);
        Hook::apply(value, PlaceIn<T>{operands, offset, lanes, cols.outer});
      });
      for (int i = 0; i < Hook::kOperands; ++i) operands[i] += problem.operands[i].rows.inner;
      if (addend) addend += problem.addend.rows.inner;
    }
  });
}

// Applies the problem's epilogue to finished sums [rows, kSumStride].
STK_INLINE void finish(const Contraction& problem, int64_t group, const Run& rows, Range cols,
                       const float* sums) {
  switch (problem.epilogue) {
    case Epilogue::store:
      return with_type(problem.operands[0].half, [&](auto type) STK_LAMBDA {
        finish_with<Store, decltype(type)>(problem, group, rows, cols, sums);
      });
    case Epilogue::gates:
      return finish_with<Gates>(problem, group, rows, cols, sums);
    case Epilogue::update:
      return finish_with<Update>(problem, group, rows, cols, sums);
    case Epilogue::update_backward:
      return finish_with<UpdateBackward>(problem, group, rows, cols, sums);
    case Epilogue::reset_backward:
      return finish_with<ResetBackward>(problem, group, rows, cols, sums);
  }
}

}  // namespace stkernels::STK_ISA
