// One level of the pyramid: its GRU, and the convolution that makes the next level. A tile of
// sequences goes through all steps, a segment at a time, and its gates never leave the cache.
// stkernels/kernels/reference_pyramid.py has the same passes in PyTorch.
#pragma once

#include "parallel.h"
#include "pyramid_weights.h"

namespace stkernels::STK_ISA {

class LevelTile : LevelSizes {
 public:
  static constexpr int kSequences = 2 * kTileRows;

  LevelTile(const PyramidLevel& level, Arena& arena)
      : LevelSizes(level),
        level_(level),
        weights_(level, with_spare(arena)),
        back_(level, arena),
        inputs_(take_rows(arena, level.segment + 1, channels + part)),
        gates_(take_rows(arena, level.segment, kGateParts * part)),
        windows_(take_rows(arena, level.segment, window)),
        outputs_(take_rows(arena, level.segment, channels)),
        carry_(take_rows(arena, 1, part)) {}

  void run(Range parts, int64_t all_parts) {
    weights_.pack(level_.weights);
    if (level_.backward) back_.pack(level_.weights);
    for (int64_t index = parts.begin; index < parts.end; ++index) {
      if (level_.backward) back_.reset_sums();
      const Range tiles = part_of(ceil_div(level_.sequences, kSequences), index, all_parts);
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        first_ = tile * kSequences, count_ = min(kSequences, level_.sequences - first_);
        level_.backward ? backward() : forward();
      }
      if (level_.backward) back_.write_sums(level_.partial_grads, index * level_.part_stride);
    }
  }

 private:
  static constexpr int kBunch = 4;

  Arena& with_spare(Arena& arena) const {
    const int64_t widest = whole_vectors(channels) + whole_vectors(window) + kGateParts * part;
    if (level_.bf16) arena.spare = take_rows(arena, level_.segment, widest).data;
    return arena;
  }

  static Rows take_rows(Arena& arena, int64_t steps, int64_t floats) {
    return {arena.take(steps * kSequences * odd_lines(floats)), odd_lines(floats)};
  }

  static STK_INLINE void copy(float* to, const float* from, int64_t floats) {
    for_each_vector(floats, [&](int64_t i, int lanes)
                                STK_LAMBDA { store(to + i, load(from + i, lanes), lanes); });
  }

  static STK_INLINE void add(float* to, Vec v, int lanes = kLanes) {
    store(to, load(to, lanes) + v, lanes);
  }

  Rows x_at(int64_t step) const {
    return Rows{level_.x, level_.sequence_stride}.from(first_, step * level_.step_stride);
  }

  // Of a contiguous tensor [sequences, steps, channels].
  Rows rows_at(float* data, int64_t steps, int64_t step) const {
    return Rows{data, steps * channels}.from(first_, step * channels);
  }

  // The state before step `begin`, where a segment other than the first begins.
  Rows checkpoint(int64_t begin) const {
    return Rows{level_.checkpoints, hidden}.from((begin / level_.segment - 1) * level_.sequences +
                                                 first_);
  }

  Rows states(int64_t slot) const { return inputs_.from(slot * count_, channels); }

  void copy_rows(Rows to, Rows from, int64_t floats) const {
    for (int64_t r = 0; r < count_; ++r) copy(to[r], from[r], floats);
  }

  void clear_rows(Rows rows, int64_t floats) const {
    for (int64_t r = 0; r < count_; ++r) clear(rows[r], floats);
  }

  // Main memory that the tile is about to use: its sequences are too many streams for the hardware.
  struct Upcoming {
    Rows streams[5];
    int64_t floats[5];
    int count = 0;

    void add(Rows rows, int64_t width) { streams[count] = rows, floats[count++] = width; }
    STK_INLINE void prefetch(int64_t row) const {
      for (int s = 0; s < count; ++s)
        for (int64_t i = 0; i < floats[s]; i += 16) __builtin_prefetch(streams[s][row] + i, 0, 2);
    }
  };

  Upcoming upcoming_at(int64_t step) const {
    const int64_t steps = level_.steps, segment = level_.segment, window = step / level_.stride;
    const bool is_backward = level_.backward;
    Upcoming upcoming;
    // Past the end of this tile's steps come those of the next tile.
    const int64_t ahead = is_backward ? step - segment : step + 2;
    if (ahead >= 0 && ahead < steps)
      upcoming.add(x_at(ahead), channels);
    else if (first_ + 2 * kSequences <= level_.sequences)
      upcoming.add(x_at((ahead % steps + steps) % steps).from(kSequences), channels);
    if (level_.grad_x) upcoming.add(rows_at(level_.grad_x, steps, step), channels);
    if (window < level_.next_steps) {
      float* next = is_backward && step % level_.stride ? level_.grad_next : level_.next;
      if (is_backward || step % level_.stride == 0)
        upcoming.add(rows_at(next, level_.next_steps, window), channels);
    }
    const int64_t begin = step + (is_backward ? 1 - 2 * segment : 1);
    if (level_.checkpoints && begin % segment == 0 && begin > 0 && begin < steps)
      upcoming.add(checkpoint(begin), hidden);
    return upcoming;
  }

  // Calls body(some rows). The last row is repeated to fill a bunch, so load before storing.
  template <class Body>
  STK_INLINE void for_each_bunch(Body body) {
    for (int64_t r = 0, count = count_; r < count; r += kBunch) {
      int64_t rows[kBunch];
      STK_EACH(i, kBunch) rows[i] = min(r + i, count - 1);
      body(rows);
    }
  }

  void forward() {
    clear_rows(states(0), part);
    for (int64_t step = 0; step < level_.steps; ++step) {
      if (step && step % level_.segment == 0 && level_.checkpoints)
        copy_rows(checkpoint(step), states(0), hidden);
      advance<false>(step, 0, 0);
      if ((step + 1) % level_.segment == 0 || step + 1 == level_.steps)
        convolve({step / level_.segment * level_.segment, step + 1});
    }
    copy_rows(Rows{level_.last, level_.last_stride}.from(first_), states(0), hidden);
  }

  void backward() {
    clear_rows(carry_, part);
    copy_rows(carry_, Rows{level_.grad_last, level_.last_stride}.from(first_), hidden);
    for (int64_t index = ceil_div(level_.steps, level_.segment) - 1; index >= 0; --index) {
      const Range steps = {index * level_.segment, min((index + 1) * level_.segment, level_.steps)};
      clear_rows(states(0), part);
      if (index) copy_rows(states(0), checkpoint(steps.begin), hidden);
      for (int64_t slot = 0; slot < steps.size(); ++slot)
        advance<true>(steps.begin + slot, slot, slot + 1);
      for (int64_t slot = steps.size() - 1; slot >= 0; --slot) retreat(steps.begin + slot, slot);

      const int64_t rows = steps.size() * count_, zeros = index ? 0 : count_;
      back_.input_sums.add_products(inputs_, gates_, rows);
      back_.state_sums.add_products(states(0).from(zeros), gates_.from(zeros, part), rows - zeros);
      if (level_.grad_x) {
        back_.to_input.multiply(gates_, rows, 3 * part, outputs_);
        for (int64_t slot = 0; slot < steps.size(); ++slot)
          copy_rows(rows_at(level_.grad_x, level_.steps, steps.begin + slot),
                    outputs_.from(slot * count_), channels);
      }
      convolve_backward(steps);
    }
  }

  // One step, from the state in `slot` to that in `next_slot`. `Record` keeps the gates.
  template <bool Record>
  void advance(int64_t step, int64_t slot, int64_t next_slot) {
    const Rows inputs = inputs_.from(slot * count_), gates = gates_.from(slot * count_);
    const Rows before = states(slot), after = states(next_slot);
    const int64_t depth = step ? hidden : 0, width = part, units = hidden;
    copy_rows(inputs, x_at(step), channels);
    weights_.gates.multiply(inputs, count_, channels + depth, gates.from(0, kReset * width));
    weights_.from_input.multiply(inputs, count_, channels, gates);
    weights_.from_state.multiply(before, count_, depth, gates.from(0, kFromState * width));

    const float* bias = step ? weights_.bias : weights_.first_bias;
    // Padding reads as 0, so it stays finite.
    const Upcoming upcoming = upcoming_at(step);
    for_each_bunch([&](const int64_t (&rows)[kBunch]) STK_LAMBDA {
      STK_EACH(i, kBunch) upcoming.prefetch(rows[i]);
      float* row[kBunch];
      STK_EACH(i, kBunch) row[i] = gates[rows[i]];
      for (int64_t start = kReset * width; start <= kKeep * width; start += width)
        for_each_vector(units, [&](int64_t j, int lanes) STK_LAMBDA {
          Vec gate[kBunch];
          STK_EACH(i, kBunch) gate[i] = load(row[i] + start + j, lanes) + load(bias + start + j);
          sigmoid(gate);
          STK_EACH(i, kBunch) store(row[i] + start + j, gate[i]);
        });
      for_each_vector(units, [&](int64_t j, int lanes) STK_LAMBDA {
        const auto sum = [&](int i, int g) STK_LAMBDA {
          return load(row[i] + g * width + j, lanes) + load(bias + g * width + j);
        };
        Vec candidate[kBunch], next[kBunch];
        STK_EACH(i, kBunch) {
          next[i] = sum(i, kFromState);
          candidate[i] = sum(i, kFromInput) + load(row[i] + kReset * width + j) * next[i];
        }
        STK_EACH(i, kBunch) if (Record) store(row[i] + kFromState * width + j, next[i]);
        tanh(candidate);
        STK_EACH(i, kBunch) {
          const Vec change = load(before[rows[i]] + j) - candidate[i];
          next[i] = candidate[i] + load(row[i] + kKeep * width + j) * change;
          if (Record) store(row[i] + j, candidate[i]);
        }
        STK_EACH(i, kBunch) store(after[rows[i]] + j, next[i]);
      });
    });
  }

  // Replaces a step's gates with the gradients of their sums, and moves the carry before the step.
  void retreat(int64_t step, int64_t slot) {
    const Rows gates = gates_.from(slot * count_), before = states(slot), carry = carry_;
    const int64_t width = part, count = count_;
    for_each_vector(hidden, [&](int64_t j, int lanes) STK_LAMBDA {
      Vec sums[kGateParts] = {};
      for (int64_t r = 0; r < count; ++r) {
        float* row = gates[r] + j;
        const Vec candidate = load(row), reset = load(row + kReset * width);
        const Vec keep = load(row + kKeep * width), grad = load(carry[r] + j, lanes);
        const Vec replaced = grad * (1.0f - keep);
        Vec grads[kGateParts];
        grads[kFromInput] = replaced * (1.0f - candidate * candidate);
        grads[kFromState] = grads[kFromInput] * reset;
        grads[kReset] = grads[kFromState] * load(row + kFromState * width) * (1.0f - reset);
        grads[kKeep] = replaced * keep * (load(before[r] + j) - candidate);
        store(carry[r] + j, grad * keep);
        STK_UNROLL
        for (int g = 0; g < kGateParts; ++g) store(row + g * width, grads[g]), sums[g] += grads[g];
      }
      STK_UNROLL
      for (int g = 0; g < kGateParts; ++g) add(back_.bias_sums + g * width + j, sums[g]);
    });
    if (step) back_.to_state.multiply(gates.from(0, width), count, 3 * width, carry, true);
  }

  // Calls body(the window's first row, a tap's first column, its step) for the taps of `windows`.
  template <class Body>
  void for_each_tap(Range windows, Body body) const {
    for (int64_t w = windows.begin; w < windows.end; ++w)
      for (int64_t tap = 0; tap < level_.kernel; ++tap)
        body((w - windows.begin) * count_, tap * channels,
             level_.first_step + w * level_.stride + tap);
  }

  // Copies the windows that begin within `steps`. Their gradients then go only to steps that the
  // backward pass has reached.
  Range gather_windows(Range steps) {
    const auto before = [&](int64_t step) {
      const int64_t count = step ? ceil_div(max(step - level_.first_step, 0), level_.stride) : 0;
      return min(count, level_.next_steps);
    };
    const Range windows = {before(steps.begin), before(steps.end)};
    for_each_tap(windows, [&](int64_t row, int64_t col, int64_t step) {
      const Rows to = windows_.from(row, col);
      step < 0 ? clear_rows(to, channels) : copy_rows(to, x_at(step), channels);
    });
    return windows;
  }

  // Calls body(its row of outputs_, its offset in the next level) for each window and sequence.
  template <class Body>
  STK_INLINE void for_each_output(Range windows, Body body) const {
    for (int64_t r = 0; r < count_; ++r)
      for (int64_t w = windows.begin; w < windows.end; ++w)
        body(outputs_[(w - windows.begin) * count_ + r],
             ((first_ + r) * level_.next_steps + w) * channels);
  }

  void convolve(Range steps) {
    const Range windows = gather_windows(steps);
    weights_.conv.multiply(windows_, windows.size() * count_, window, outputs_);
    float *next = level_.next, *bias = level_.weights.conv_bias;
    for_each_output(windows, [&](const float* row, int64_t offset) STK_LAMBDA {
      for_each_vector(channels, [&](int64_t c, int lanes) STK_LAMBDA {
        store(next + offset + c, at_least(load(row + c) + load(bias + c, lanes), Vec{}), lanes);
      });
    });
  }

  void convolve_backward(Range steps) {
    const Range windows = gather_windows(steps);
    const int64_t rows = windows.size() * count_;
    if (!rows) return;
    float *next = level_.next, *grad_next = level_.grad_next, *sums = back_.conv_bias_sums;
    for_each_output(windows, [&](float* row, int64_t offset) STK_LAMBDA {
      for_each_vector(channels, [&](int64_t c, int lanes) STK_LAMBDA {
        const Vec grad = load(grad_next + offset + c, lanes);
        const Vec passed = load(next + offset + c, lanes) <= 0 ? Vec{} : grad;
        store(row + c, passed), add(sums + c, passed);
      });
    });
    back_.conv_sums.add_products(windows_, outputs_, rows);
    if (!level_.grad_x) return;
    back_.to_window.multiply(outputs_, rows, channels, windows_);
    for_each_tap(windows, [&](int64_t row, int64_t col, int64_t step) {
      if (step < 0) return;
      const Rows to = rows_at(level_.grad_x, level_.steps, step), from = windows_.from(row, col);
      for (int64_t r = 0; r < count_; ++r)
        for_each_vector(channels, [&](int64_t c, int lanes) STK_LAMBDA {
          add(to[r] + c, load(from[r] + c, lanes), lanes);
        });
    });
  }

  const PyramidLevel level_;
  ForwardWeights weights_;
  BackwardWeights back_;
  // A row for each step of a segment and each sequence.
  const Rows inputs_;  // the input, and then the state before the step
  const Rows gates_, windows_, outputs_;
  const Rows carry_;  // the state's gradient
  int64_t first_, count_;
};

// A forward pass sums nothing across tiles, so each is a part of its own.
inline int64_t level_parts(const PyramidLevel& level) {
  const int64_t tiles = ceil_div(level.sequences, LevelTile::kSequences);
  if (!level.backward) return tiles;
  // Enough for most processors, unless clearing and adding their sums would show in the time.
  const int64_t affordable = min(tiles * level.steps / 64, (1 << 23) / max(level.part_stride, 1));
  return min(tiles, min(max(affordable, 8), 128));
}

inline int64_t level_workspace(const PyramidLevel& level, int threads) {
  Arena counter = {nullptr};
  LevelTile(level, counter);
  return counter.used * min(threads, level_parts(level));
}

inline void run_level(const PyramidLevel& level, int threads) {
  const int64_t parts = level_parts(level), workers = min(threads, parts);
  parallel_ranges(workers, threads, [&](Range own) {
    Arena arena = {level.workspace + own.begin * level_workspace(level, 1)};
    LevelTile(level, arena).run({own.begin * parts / workers, own.end * parts / workers}, parts);
  });
}

}  // namespace stkernels::STK_ISA
