// A pyramid level's weights, packed for the matrix tile, and the sums of their gradients.
#pragma once

#include "pack.h"
#include "tile.h"

namespace stkernels::STK_ISA {

STK_INLINE int64_t whole_vectors(int64_t floats) { return ceil_div(floats, kLanes) * kLanes; }

// A row length of an odd number of cache lines, so that a column spreads over all sets of L1.
STK_INLINE int64_t odd_lines(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

// Hands out parts of a workspace. Without one it only counts.
struct Arena {
  float* start;
  int64_t used = 0;
  float* spare = nullptr;  // for bf16 products: room for the operands of one, in pairs

  float* take(int64_t floats) {
    float* part = start ? start + used : nullptr;
    used += ceil_div(floats, 16) * 16;
    return part;
  }
};

struct Rows {
  float* data;
  int64_t stride;

  STK_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  STK_INLINE Rows from(int64_t row, int64_t col = 0) const { return {(*this)[row] + col, stride}; }
};

STK_INLINE void clear(float* to, int64_t floats) { __builtin_memset(to, 0, 4 * floats); }

// A matrix [depth, cols] as panels of columns, each of which stays in L1 for all rows of a product.
class Panels {
 public:
  Panels(Arena& arena, int64_t depth, int64_t cols)
      : spare_(arena.spare),
        depth_(depth),
        cols_(whole_vectors(cols)),
        size_(depth * ceil_div(cols, kPanelCols) * kPanelCols),
        data_(arena.take(size_)) {}

  void reset() { clear(data_, size_); }

  // Once it holds its weights.
  void seal() {
    for (int64_t c = 0; kHasPairs && spare_ && c < cols_; c += kPanelCols)
      pair_rows(&at(0, c), kPanelCols, &at(0, c), kPanelCols, depth_, kPanelCols);
  }

  STK_INLINE float& at(int64_t k, int64_t col) const {
    return data_[(col / kPanelCols * depth_ + k) * kPanelCols + col % kPanelCols];
  }

  // Copies a matrix [depth, cols] to the block whose corner here is (k, col), on a whole vector.
  void read(int64_t k, int64_t col, int64_t depth, int64_t cols, const float* matrix,
            int64_t k_stride, int64_t col_stride) const {
    for_each_panel(col, cols, [&](int64_t c, int64_t width) {
      pack(&at(k, col + c), kPanelCols, matrix + c * col_stride, k_stride, col_stride, depth,
           width);
    });
  }

  // Copies all the depth of some columns, transposed, to a contiguous matrix.
  void write(int64_t col, int64_t cols, float* matrix) const {
    for_each_panel(col, cols, [&](int64_t c, int64_t width) {
      pack(matrix + c * depth_, depth_, &at(0, col + c), 1, kPanelCols, width, depth_);
    });
  }

  // out[rows, cols] = left[rows, depth] · this. Only the first `depth` rows of this take part.
  void multiply(Rows left, int64_t rows, int64_t depth, Rows out, bool accumulate = false) const {
    if (kHasPairs && spare_) {
      const Rows pairs = {spare_, odd_lines(pairs_in(depth))};
      for (int64_t r = 0; r < rows; ++r) pair_along(pairs[r], left[r], depth);
      left = pairs, depth = pairs_in(depth);
    }
    for (int64_t c = 0; c < cols_; c += kPanelCols)
      run({left.data, left.stride, 1, vectors(&at(0, c)), kTileVectors, vectors(out.data + c),
           out.stride / kLanes, depth, accumulate},
          rows, c);
  }

  // this += leftᵀ · right, both of `rows` rows.
  void add_products(Rows left, Rows right, int64_t rows) {
    if (kHasPairs && spare_) {
      const Rows pairs = {spare_, odd_lines(whole_vectors(depth_) + cols_)};
      const Rows beside = pairs.from(0, whole_vectors(depth_));
      pair_rows(pairs.data, pairs.stride, left.data, left.stride, rows, depth_);
      pair_rows(beside.data, pairs.stride, right.data, right.stride, rows, cols_);
      left = pairs, right = beside, rows = pairs_in(rows);
    }
    for (int64_t c = 0; c < cols_; c += kPanelCols)
      run({left.data, 1, left.stride, vectors(right.data + c), right.stride / kLanes,
           vectors(&at(0, c)), kTileVectors, rows, true},
          depth_, c);
  }

 private:
  template <class Body>
  static STK_INLINE void for_each_panel(int64_t col, int64_t cols, Body body) {
    for (int64_t c = 0, width; c < cols; c += width)
      body(c, width = min(cols - c, kPanelCols - (col + c) % kPanelCols));
  }

  // The panel from column `c`.
  STK_INLINE void run(const CachedProduct<float>& product, int64_t rows, int64_t c) const {
    const int64_t cols = min(kPanelCols, cols_ - c) / kLanes;
    if constexpr (kHasPairs)
      if (spare_) return multiply_cached<float, true>(product, rows, cols);
    multiply_cached<float>(product, rows, cols);
  }

  static STK_INLINE Vec* vectors(float* aligned) { return reinterpret_cast<Vec*>(aligned); }

  float* const spare_;
  const int64_t depth_, cols_, size_;
  float* const data_;
};

// A row of gates has these four parts, each of whole vectors. The first three come from the input
// and the last three from the state, so either product's gradient is one stretch of the row.
enum GatePart { kFromInput, kReset, kKeep, kFromState, kGateParts };

// Where the three blocks of torch.nn.GRU's input weights go. Those of the state are in order.
constexpr int kInputOrder[3] = {kReset, kKeep, kFromInput};

struct LevelSizes {
  int64_t channels, hidden, part, window;  // `part` is the hidden size in whole vectors

  explicit LevelSizes(const PyramidLevel& level)
      : channels(level.channels),
        hidden(level.hidden),
        part(whole_vectors(hidden)),
        window(level.next_steps ? level.kernel * channels : 0) {}
};

class ForwardWeights : LevelSizes {
 public:
  Panels gates, from_input, from_state, conv;
  float* bias;        // a row of gates
  float* first_bias;  // for the first step, which skips the products of its zero state

  ForwardWeights(const PyramidLevel& level, Arena& arena)
      : LevelSizes(level),
        gates(arena, channels + hidden, 2 * part),
        from_input(arena, channels, part),
        from_state(arena, hidden, part),
        conv(arena, window, channels),
        bias(arena.take(kGateParts * part)),
        first_bias(arena.take(kGateParts * part)) {}

  void pack(const LevelWeights& given) {
    gates.reset(), from_input.reset(), from_state.reset(), conv.reset();
    clear(bias, kGateParts * part), clear(first_bias, kGateParts * part);
    for (int g = 0; g < 3; ++g) {
      const int64_t row = g * hidden, col = g % 2 * part;
      (g < 2 ? gates : from_input)
          .read(0, col, channels, hidden, given.input + row * channels, 1, channels);
      (g < 2 ? gates : from_state)
          .read(g < 2 ? channels : 0, col, hidden, hidden, given.state + row * hidden, 1, hidden);
      for (int64_t j = 0; j < hidden; ++j) {
        const int64_t input = kInputOrder[g] * part + j, state = (kReset + g) * part + j;
        Vec skipped = {};  // 0, unless a weight is not finite
        for_each_vector(hidden, [&](int64_t k, int lanes) STK_LAMBDA {
          skipped += 0.0f * load(given.state + (row + j) * hidden + k, lanes);
        });
        first_bias[input] = bias[input] += given.input_bias[row + j];
        first_bias[state] = (bias[state] += given.state_bias[row + j]) + sum_lanes(skipped);
      }
    }
    if (window) conv.read(0, 0, window, channels, given.conv, 1, window);
    gates.seal(), from_input.seal(), from_state.seal(), conv.seal();
  }
};

class BackwardWeights : LevelSizes {
 public:
  Panels to_input, to_state, to_window;
  Panels input_sums, state_sums, conv_sums;  // the gradients, transposed
  float *bias_sums, *conv_bias_sums;

  BackwardWeights(const PyramidLevel& level, Arena& arena)
      : LevelSizes(level),
        to_input(arena, 3 * part, channels),
        to_state(arena, 3 * part, hidden),
        to_window(arena, channels, window),
        input_sums(arena, channels, 3 * part),
        state_sums(arena, hidden, 3 * part),
        conv_sums(arena, window, channels),
        bias_sums(arena.take(kGateParts * part)),
        conv_bias_sums(arena.take(channels)) {}

  void pack(const LevelWeights& given) {
    to_input.reset(), to_state.reset(), to_window.reset();
    for (int g = 0; g < 3; ++g) {
      to_input.read(kInputOrder[g] * part, 0, hidden, channels, given.input + g * hidden * channels,
                    channels, 1);
      to_state.read(g * part, 0, hidden, hidden, given.state + g * hidden * hidden, hidden, 1);
    }
    to_window.read(0, 0, channels, window, given.conv, window, 1);
    to_input.seal(), to_state.seal(), to_window.seal();
  }

  void reset_sums() {
    input_sums.reset(), state_sums.reset(), conv_sums.reset();
    clear(bias_sums, kGateParts * part), clear(conv_bias_sums, whole_vectors(channels));
  }

  void write_sums(const LevelWeights& grads, int64_t offset) const {
    for (int g = 0; g < 3; ++g) {
      const int64_t row = g * hidden;
      input_sums.write(kInputOrder[g] * part, hidden, grads.input + offset + row * channels);
      state_sums.write(g * part, hidden, grads.state + offset + row * hidden);
      for (int64_t j = 0; j < hidden; ++j) {
        grads.input_bias[offset + row + j] = bias_sums[kInputOrder[g] * part + j];
        grads.state_bias[offset + row + j] = bias_sums[(kReset + g) * part + j];
      }
    }
    if (!window) return;
    conv_sums.write(0, channels, grads.conv + offset);
    for (int64_t c = 0; c < channels; ++c) grads.conv_bias[offset + c] = conv_bias_sums[c];
  }
};

}  // namespace stkernels::STK_ISA
