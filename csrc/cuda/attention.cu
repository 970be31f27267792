// Graph attention over edge lists. A team of up to 32 threads serves one (graph, node, head), and
// splits its channels, so a neighbour's row is one coalesced read.
#include <cuda_runtime.h>

#include "../attention/rows.h"
#include "device.h"
#include "interface.h"

namespace stkernels::cuda {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kStoredScalars = kNodeScalars - kShift;  // the scores are read where they lie

// What a thread moves at once.
template <int Width>
struct alignas(4 * Width) Channels {
  float at[Width];
};

template <int Width>
class Team {
 public:
  using Real = float;
  static constexpr int kChunk = 8;  // reads in flight per thread
  using Edges = Chunk<kChunk>;

  uint32_t key;
  int64_t topology;

  STK_SHARED Team(const Attention& problem, int64_t graph, int64_t head, int size)
      : problem_(problem), graph_(graph), head_(head), size_(size), rank_(threadIdx.x % size) {
    key = stream_key(problem, uint32_t(graph * problem.heads + head));
    topology = problem.topologies > 1 ? graph : 0;
  }

  static STK_SHARED float exp(float x) { return __expf(x); }

  STK_SHARED float get(NodeScalar which, int64_t node) const {
    if (which == kReceiver) return *at(kReceiverScores, node);
    return which == kSender ? *at(kSenderScores, node) : *stored(which, node);
  }
  STK_SHARED void set(NodeScalar which, int64_t node, float x) const {
    if (rank_ == 0) *stored(which, node) = x;
  }
  STK_SHARED void write(FieldName name, int64_t node, float x) const {
    if (rank_ == 0) *at(name, node) = x;
  }

  STK_SHARED void dots(FieldName own, int64_t node, FieldName others, const Edges& chunk,
                       float* out) const {
    STK_FOR_EDGES(k, chunk, kChunk) out[k] = 0;
    for (int64_t c = rank_ * Width; c < problem_.channels; c += size_ * Width) {
      const Channels<Width> row = channels(own, node, c);
      Channels<Width> rows[kChunk];
      STK_FOR_EDGES(k, chunk, kChunk) rows[k] = channels(others, chunk.nodes[k], c);
      STK_FOR_EDGES(k, chunk, kChunk) {
        for (int i = 0; i < Width; ++i) out[k] = fmaf(row.at[i], rows[k].at[i], out[k]);
      }
    }
    // A team's threads have the same edges, so all of them come here together.
    const unsigned members = ~0u >> (32 - size_) << (threadIdx.x % 32 - rank_);
    for (int offset = size_ / 2; offset > 0; offset /= 2) {
      STK_FOR_EDGES(k, chunk, kChunk) out[k] += __shfl_xor_sync(members, out[k], offset);
    }
  }

  STK_SHARED void add_rows(FieldName to, int64_t node, FieldName from, const Edges& chunk,
                           const float* weights, float scale, bool has_bias) const {
    for (int64_t c = rank_ * Width; c < problem_.channels; c += size_ * Width) {
      Channels<Width> rows[kChunk], sum = {}, bias = {};
      STK_FOR_EDGES(k, chunk, kChunk) rows[k] = channels(from, chunk.nodes[k], c);
      if (!chunk.first) sum = channels(to, node, c);
      if (chunk.last && has_bias) bias = channels(kBias, 0, c);
      for (int i = 0; i < Width; ++i) {
        float part = 0;
        STK_FOR_EDGES(k, chunk, kChunk) part = fmaf(weights[k], rows[k].at[i], part);
        sum.at[i] = chunk.last ? fmaf(sum.at[i] + part, scale, bias.at[i]) : sum.at[i] + part;
      }
      channels(to, node, c) = sum;
    }
  }

 private:
  STK_SHARED float* at(FieldName name, int64_t node) const {
    const Field& field = problem_.fields[name];
    return field.data + graph_ * field.graph + head_ * field.head + node * field.node;
  }
  STK_SHARED Channels<Width>& channels(FieldName name, int64_t node, int64_t first) const {
    return *reinterpret_cast<Channels<Width>*>(at(name, node) + first);
  }
  STK_SHARED float* stored(NodeScalar which, int64_t node) const {
    const int64_t row = (graph_ * problem_.nodes + node) * problem_.heads + head_;
    return problem_.workspace + row * kStoredScalars + (which - kShift);
  }

  const Attention& problem_;
  const int64_t graph_, head_;
  const int size_, rank_;
};

template <Sweep Which, int Width>
__global__ void __launch_bounds__(kBlockThreads)
    attention_kernel(Attention problem, int team_size) {
  const int64_t row = int64_t(blockIdx.x) * (kBlockThreads / team_size) + threadIdx.x / team_size;
  const int64_t graph = row / problem.heads / problem.nodes;
  if (graph >= problem.graphs) return;  // whole teams leave, and no shuffle names another team
  const Team<Width> team(problem, graph, row % problem.heads, team_size);
  sweep_row<Which>(problem, team, int32_t(row / problem.heads % problem.nodes));
}

template <Sweep Which, int Width>
cudaError_t launch(Attention problem, cudaStream_t stream) {
  int team_size = 1;
  while (team_size < 32 && team_size * Width < problem.channels) team_size *= 2;
  const int64_t rows = problem.graphs * problem.nodes * problem.heads;
  const int64_t blocks = (rows * team_size + kBlockThreads - 1) / kBlockThreads;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&problem, &team_size};
  return cudaLaunchKernel(attention_kernel<Which, Width>, dim3(unsigned(blocks)),
                          dim3(kBlockThreads), arguments, 0, stream);
}

template <int Width>
cudaError_t launch_pass(const Attention& problem, cudaStream_t stream) {
  if (!problem.backward) return launch<Sweep::forward, Width>(problem, stream);
  const cudaError_t error = launch<Sweep::receivers, Width>(problem, stream);
  return error == cudaSuccess ? launch<Sweep::senders, Width>(problem, stream) : error;
}

bool rows_are_aligned(const Attention& problem) {
  int64_t bytes = 4 * problem.channels;
  const FieldName with_channels[] = {kValues, kOut, kBias, kGrad, kGradValues};
  for (const FieldName name : with_channels) {
    const Field& field = problem.fields[name];
    bytes |= int64_t(field.data) | 4 * (field.graph | field.node | field.head);
  }
  return bytes % 16 == 0;
}

}  // namespace

int64_t attention_workspace(const Attention& problem) {
  if (!problem.backward) return 0;
  return problem.graphs * problem.nodes * problem.heads * kStoredScalars;
}

const char* attend(const Attention& problem, int device, void* stream) {
  const auto pass = rows_are_aligned(problem) ? launch_pass<4> : launch_pass<1>;
  return on_device(device, [&] { return pass(problem, static_cast<cudaStream_t>(stream)); });
}

}  // namespace stkernels::cuda
