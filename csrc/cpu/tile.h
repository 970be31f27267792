// The one matrix tile: up to 6 rows by one panel of columns, summed in registers.
#pragma once

#include "pairs.h"
#include "prefetch.h"

namespace stkernels::STK_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kPanelCols = kTileVectors * kLanes;
constexpr int kFloatDepth = 320, kMaxDepth = kFloatDepth * (kHasPairs ? 2 : 1);
constexpr int kBlockCols = 192;  // a packed block of kFloatDepth × kBlockCols stays in L2
constexpr int kSumStride = kBlockCols + 16;   // a row's last vector may begin anywhere
constexpr int kStripStride = kMaxDepth + 16;  // pack() may write one vector past a row's end
constexpr int kPrefetchEvery = 32;            // steps of depth

// Consecutive rows of a panel, where they lie in the right operand.
struct PanelSource {
  const void* data;
  int64_t stride;
  int depth;
};

struct Tile {
  const float* strip;  // [rows, kStripStride], packed from the left operand
  float* panel;        // [depth, kPanelCols], packed from the right operand
  float* sums;         // [rows, kSumStride]
  int depth;
  bool accumulate;
  bool pairs;  // the operands and the depth are in pairs of bf16
  // When given, the tile reads these instead and fills `panel` as it goes. The stores use idle
  // ports, so packing is free, which matters when a panel serves only one batch of rows.
  const PanelSource* sources;
  int cols;  // of the sources
};

// One step of depth. `Left` is a scalar for a matrix product, and a Vec for one in each lane.
template <bool Pairs, int Rows, int Vectors, class Left>
STK_INLINE void add_outer_product(Vec (&sums)[Rows][Vectors], const Left* left, int64_t stride,
                                  const Vec (&row)[Vectors]) {
  STK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    Vec factor = splat(left[r * stride]);
    if constexpr (sizeof(Left) == sizeof(Vec)) factor = in_register(factor);
    STK_UNROLL
    for (int v = 0; v < Vectors; ++v)
      sums[r][v] =
          Pairs ? add_pair_products(sums[r][v], factor, row[v]) : sums[r][v] + factor * row[v];
  }
}

template <int Rows, int Vectors>
STK_INLINE void store_sums(Vec (&sums)[Rows][Vectors], float* out, int64_t stride,
                           bool accumulate) {
  if (accumulate) {
    STK_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i)
      sums[i / Vectors][i % Vectors] += load(out + i / Vectors * stride + i % Vectors * kLanes);
  }
  STK_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i)
    store(out + i / Vectors * stride + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
}

template <int Rows, int Vectors, bool Pack, bool Pairs = false>
__attribute__((noinline)) void multiply_tile(const Tile& tile, PrefetchQueue& ahead) {
  Vec sums[Rows][Vectors];
  STK_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec{};

  const float* left = tile.strip;
  const float* const left_end = left + tile.depth;
  float* packed = tile.panel;
  const auto last_lanes = lanes_mask(tile.cols - (Vectors - 1) * kLanes);
  for (const PanelSource* source = tile.sources; left < left_end; source += Pack) {
    const float* right = Pack ? (const float*)source->data : packed;
    const int64_t stride = Pack ? source->stride : kPanelCols;
    const float* const source_end = Pack ? left + source->depth : left_end;
    const auto step = [&]() __attribute__((always_inline)) {
      Vec row[Vectors];
      STK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const float* const from = right + v * kLanes;
        row[v] = Pack && v == Vectors - 1 ? load_masked(from, last_lanes) : load(from);
        if (Pack) store(packed + v * kLanes, row[v]);
      }
      add_outer_product<Pairs>(sums, left, kStripStride, row);
      left += 1, right += stride, packed += kPanelCols;
    };
    while (source_end - left >= kPrefetchEvery) {
      ahead.step();
      // Unrolled, GCC spills a sum, and the tile is 5% slower.
      _Pragma("GCC unroll 1") for (int k = 0; k < kPrefetchEvery; ++k) step();
    }
    if (left < source_end) ahead.step();
    _Pragma("GCC unroll 1") while (left < source_end) step();
  }
  store_sums(sums, tile.sums, kSumStride, tile.accumulate);
}

// Runs the instance of the tile for this many rows and vectors.
template <int Rows = kTileRows, int Vectors = kTileVectors>
STK_INLINE void multiply(int rows, int vectors, const Tile& tile, PrefetchQueue& ahead) {
  if constexpr (Rows > 1 && Vectors == kTileVectors)
    if (rows < Rows) return multiply<Rows - 1, Vectors>(rows, vectors, tile, ahead);
  if constexpr (Vectors > 1)
    if (vectors < Vectors) return multiply<Rows, Vectors - 1>(rows, vectors, tile, ahead);
  if constexpr (kHasPairs)
    if (tile.pairs) return multiply_tile<Rows, Vectors, false, true>(tile, ahead);
  if (tile.sources)
    multiply_tile<Rows, Vectors, true>(tile, ahead);
  else
    multiply_tile<Rows, Vectors, false>(tile, ahead);
}

// A product of operands that are in cache. With a Vec for `Left`, each lane has its own matrices.
template <class Left>
struct CachedProduct {
  const Left* left;
  int64_t left_row, left_step;
  const Vec* right;
  int64_t right_step;
  Vec* out;
  int64_t out_row, depth;
  bool accumulate;
};

template <class Left, bool Pairs, int Rows, int Vectors = kTileVectors>
STK_INLINE void multiply_strip(const CachedProduct<Left>& product, int64_t r, int64_t c,
                               int64_t cols) {
  const int64_t left_row = product.left_row, left_step = product.left_step;
  const int64_t right_step = product.right_step;
  for (; c + Vectors <= cols; c += Vectors) {
    Vec sums[Rows][Vectors];
    STK_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec{};
    const Left* left = product.left + r * left_row;
    const Vec* right = product.right + c;
    _Pragma("GCC unroll 1") for (int64_t steps = product.depth; steps > 0; --steps) {
      Vec row[Vectors];
      STK_UNROLL
      for (int v = 0; v < Vectors; ++v) row[v] = right[v];
      add_outer_product<Pairs>(sums, left, left_row, row);
      left += left_step, right += right_step;
    }
    store_sums(sums, reinterpret_cast<float*>(product.out + r * product.out_row + c),
               product.out_row * kLanes, product.accumulate);
  }
  if constexpr (Vectors > 1) multiply_strip<Left, Pairs, Rows, Vectors / 2>(product, r, c, cols);
}

// Strips are of nearly equal height, because a tile of one or two rows waits on latency.
template <class Left, bool Pairs = false, int Rows = kTileRows>
__attribute__((noinline)) void multiply_cached(const CachedProduct<Left>& product, int64_t rows,
                                               int64_t cols, int64_t r = 0) {
  for (; r < rows && rows - r > (Rows - 1) * ceil_div(rows - r, kTileRows); r += Rows)
    multiply_strip<Left, Pairs, Rows>(product, r, 0, cols);
  if constexpr (Rows > 1)
    if (r < rows) multiply_cached<Left, Pairs, Rows - 1>(product, rows, cols, r);
}

}  // namespace stkernels::STK_ISA
