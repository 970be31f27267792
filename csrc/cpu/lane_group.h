// A vector's worth of (graph, head) lanes of graph attention, and where each lane's data lies.
#pragma once

#include "../attention/edge.h"
#include "parallel.h"
#include "quads.h"

namespace stkernels::STK_ISA {

class LaneGroup {
 public:
  Bits key;
  int active;  // the lanes after these repeat the last of them
  int64_t graphs[kLanes];

  // Serves `count` streams from `first`. A stream is graph · heads + head.
  LaneGroup(const Attention& problem, int64_t first, int64_t count)
      : active(int(min(count, kLanes))), problem_(&problem) {
    int64_t graph = first / problem.heads, head = first % problem.heads;
    Bits streams;
    for (int lane = 0; lane < kLanes; ++lane) {
      graphs[lane] = graph, streams[lane] = uint32_t(graph * problem.heads + head);
      for (int name = 0; name < kFields; ++name) {
        const Field& field = problem.fields[name];
        if (field.data) starts_[name][lane] = field.data + graph * field.graph + head * field.head;
      }
      if (lane + 1 < active && ++head == problem.heads) head = 0, ++graph;
    }
    key = stream_key(problem, streams);
  }

  STK_INLINE float* at(FieldName name, int lane, int64_t node) const {
    return starts_[name][lane] + node * problem_->fields[name].node;
  }

  STK_INLINE Vec read(FieldName name, int64_t node, int64_t channel = 0) const {
    return join([&](int l) STK_LAMBDA {
      const auto value = [&](int lane) STK_LAMBDA { return at(name, lane, node)[channel]; };
      return Quad{value(l), value(l + 1), value(l + 2), value(l + 3)};
    });
  }

  STK_INLINE void write(FieldName name, int64_t node, Vec x, int64_t channel = 0) const {
    STK_UNROLL  // downwards, so that the last active lane overwrites those that repeat it
    for (int lane = kLanes - 1; lane >= 0; --lane) at(name, lane, node)[channel] = x[lane];
  }

  // to[c · stride] = channel c of every lane.
  STK_INLINE void read_row(FieldName name, int64_t node, Vec* to, int64_t stride) const {
    const Rows rows = rows_of(name, node);
    const int64_t channels = problem_->channels;
    int64_t c = 0;
    for (; c + 4 <= channels; c += 4) {
      Vec block[4];
      STK_UNROLL
      for (int i = 0; i < 4; ++i)
        block[i] = join([&](int l) STK_LAMBDA { return load_quad(rows.at[l + i] + c); });
      transpose_quads(block);
      STK_UNROLL
      for (int i = 0; i < 4; ++i) to[(c + i) * stride] = block[i];
    }
    for (; c < channels; ++c) to[c * stride] = read(name, node, c);
  }

  // Channel c of every lane = channel(c).
  template <class Channel>
  STK_INLINE void write_row(FieldName name, int64_t node, Channel channel) const {
    const Rows rows = rows_of(name, node);
    const int64_t channels = problem_->channels;
    int64_t c = 0;
    for (; c + 4 <= channels; c += 4) {
      Vec block[4] = {channel(c), channel(c + 1), channel(c + 2), channel(c + 3)};
      transpose_quads(block);
      STK_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        store_quad(rows.at[lane] + c, quad_at(block[lane % 4], lane / 4 * 4));
    }
    for (; c < channels; ++c) write(name, node, channel(c), c);
  }

  STK_INLINE void prefetch(FieldName name, int64_t node) const {
    for (int64_t channel = 0; channel < problem_->channels; channel += 16) {
      STK_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        __builtin_prefetch(at(name, lane, node) + channel, 0, 2);
    }
  }

 private:
  struct Rows {
    float* at[kLanes];
  };

  STK_INLINE Rows rows_of(FieldName name, int64_t node) const {
    Rows rows;
    STK_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) rows.at[lane] = at(name, lane, node);
    return rows;
  }

  const Attention* problem_;
  float* starts_[kFields][kLanes];
};

// Calls body(group, the group after it) for each of `indices`, so that it can prefetch.
template <class Make, class Body>
STK_INLINE void for_each_group(Range indices, Make make, Body body) {
  LaneGroup next = make(indices.begin);
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    const LaneGroup group = next;
    if (index + 1 < indices.end) next = make(index + 1);
    body(group, next);
  }
}

}  // namespace stkernels::STK_ISA
