// A block of 256 threads walks a 128 x 128 tile; each thread takes 8 rows by 8 columns, in two patches of 4 rows.
#pragma once

#include "producers.cuh"

namespace fp8 {

constexpr int kTileThreads = 256;

__host__ __device__ inline int64_t tile_count(int64_t rows, int64_t cols) {
  return ceil_div(rows, kTile) * ceil_div(cols, kTile);
}

struct Tile {
  int64_t row0, col0;

  __device__ Tile(uint32_t index, int64_t cols) {
    const auto across = static_cast<uint32_t>(ceil_div(cols, kTile));
    row0 = int64_t{index / across} * kTile, col0 = int64_t{index % across} * kTile;
  }
  // In strips of a few tiles' width, so that a matrix whose rows are each read many times stays in the cache.
  __device__ static uint32_t by_strips(uint32_t index, const Source& s) {
    constexpr uint32_t kStrip = 4;
    const auto down = static_cast<uint32_t>(ceil_div(s.rows, kTile));
    const auto across = static_cast<uint32_t>(ceil_div(s.cols, kTile));
    const uint32_t left = index / (kStrip * down) * kStrip, width = min(kStrip, across - left);
    const uint32_t within = index - left * down;
    return within / width * across + left + within % width;
  }
  __device__ static int local_col() { return threadIdx.x % 16 * 8; }
  __device__ static int local_row(int patch) { return threadIdx.x / 16 * 8 + patch * 4; }
  __device__ int64_t col() const { return col0 + local_col(); }
};

// A producer's outputs are the main matrix or its gate's half, its up half if gated, and the hidden activation.
__device__ inline const Target& target_of(const Outputs& out, int output) {
  return output == 2 ? out.hidden : out.main;
}
__device__ inline int64_t offset_of(const Source& s, int output) { return s.output_at[output]; }
template <bool kMayGate>
__device__ inline bool produces(const Source& s, const Outputs& out, int output) {
  return output == 0 || (output == 1 ? kMayGate && s.gated : out.hidden.col != nullptr);
}

// Calls on_row(patch, i, values) for the thread's eight rows, and on_patch(patch) after every four.
template <class P, class OnRow, class OnPatch>
__device__ inline void walk(const Source& s, const Tile& tile, OnRow on_row, OnPatch on_patch) {
  const int64_t top = tile.row0 + Tile::local_row(0), col = tile.col();
  const int rows = col < s.cols ? static_cast<int>(s.rows - top) : 0;
  const P producer(s, top, col);
#pragma unroll 1
  for (int first = 0; first < 2; first += P::kDepth / 4) {
    typename P::Raw raw[P::kDepth];
#pragma unroll
    for (int i = 0; i < P::kDepth; ++i) raw[i] = producer.load(s, top + first * 4 + i, col, first * 4 + i < rows);
#pragma unroll
    for (int i = 0; i < P::kDepth; ++i) {
      Vec<typename P::Value> values[P::kOutputs];
      producer.compute(s, raw[i], first * 4 + i < rows, values);
      on_row(first + i / 4, i % 4, values);
      if (i % 4 == 3) on_patch(first + i / 4);
    }
  }
}

template <class Kernel>
void allow_shared_memory(Kernel kernel, int bytes) {
  if (bytes > 32 * 1024) check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

}  // namespace fp8
