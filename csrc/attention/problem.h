// One pass of graph attention, as plain data. stkernels/kernels/attention.py has the meanings.
#pragma once

#include <stdint.h>

namespace stkernels {

// A tensor [graphs, nodes, heads] or [graphs, nodes, heads, channels], with adjacent channels.
struct Field {
  float* data;
  int64_t graph, node, head;  // strides
};

// Those that a pass does not use are null, as the bias may be.
enum FieldName {
  kValues,
  kReceiverScores,
  kSenderScores,
  kOut,
  kBias,
  kGrad,
  kGradValues,
  kGradReceiver,
  kGradSender,
  kFields
};

// The edges of each node in one direction.
struct EdgeLists {
  const int64_t* spans;  // [topologies, nodes, 2]: where a node's neighbours begin and end
  const int32_t* neighbours;
};

struct Attention {
  int64_t graphs, nodes, heads, channels;
  int64_t topologies;  // 1, or one per graph
  bool backward;
  const uint8_t* mask;  // [topologies, nodes, nodes]; null when the lists are given
  EdgeLists senders, receivers;
  float slope;
  uint32_t drop_below;  // of 2²⁴; 0 without dropout
  float keep_scale;
  const int64_t* seed;
  float* workspace;  // where the lists' kernels keep each NodeScalar
  Field fields[kFields];
};

// What the lists' kernels know of each node. The first backward sweep leaves the last three for
// the second.
enum NodeScalar { kReceiver, kSender, kShift, kInverseTotal, kMeanDot, kNodeScalars };

}  // namespace stkernels
