// Writes a tile whose values all have one scale, and so the same bytes in both orientations.
// Rows go straight to memory. Transposed bytes pass through shared memory, to leave in 128-byte lines.
#pragma once

#include "tile.cuh"

namespace fp8 {

constexpr int kStageWords = kTile * kTile / 4;
constexpr int kSumWords = kTileThreads / 32 * kTile;

// One of a thread's eight rows of a tile. All but the last line is alike for them, and so is computed once.
__device__ inline void store_row(const Source& s, const Target& t, int output, const Tile& tile, int row, uint2 bytes) {
  const int64_t top = tile.row0 + Tile::local_row(0);
  uint8_t* const first = t.row + top * t.row_stride + tile.col();
  const int count = t.row && tile.col() < round_up(s.cols, 16) ? static_cast<int>(s.rows - top) : 0;
  if (row < count) *reinterpret_cast<uint2*>(first + (row * t.row_stride + offset_of(s, output))) = bytes;
}

// The stage holds 128 columns of 32 words. The swizzle spreads a warp's writes over the banks.
__device__ inline int stage_index(int col, int word) { return col * 32 + (word ^ col / 8 % 8 * 4); }

__device__ inline void stage_patch(uint32_t* stage, int patch, const uint2 (&rows)[4]) {
  const int word = Tile::local_row(patch) / 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto at = [&](int i) { return half ? rows[i].y : rows[i].x; };
    const uint32_t left01 = __byte_perm(at(0), at(1), 0x5140), right01 = __byte_perm(at(0), at(1), 0x7362);
    const uint32_t left23 = __byte_perm(at(2), at(3), 0x5140), right23 = __byte_perm(at(2), at(3), 0x7362);
    uint32_t* column = stage + stage_index(Tile::local_col(), word) + half * 4 * 32;
    column[0] = __byte_perm(left01, left23, 0x5410);
    column[32] = __byte_perm(left01, left23, 0x7632);
    column[64] = __byte_perm(right01, right23, 0x5410);
    column[96] = __byte_perm(right01, right23, 0x7632);
  }
}

__device__ inline void flush_stage(const uint32_t* stage, const Target& t, const Tile& tile, int64_t cols,
                                   int64_t offset, int64_t length) {
  const int word = threadIdx.x % 8 * 4, col = threadIdx.x / 8;
  const int64_t row = tile.row0 + word * 4;
  const int count = row < length ? static_cast<int>(cols - tile.col0 - col) : 0;
  uint8_t* at = t.col + (offset + tile.col0 + col) * t.col_stride + row;
#pragma unroll
  for (int i = 0; i < kTile; i += 32, at += 32 * t.col_stride)
    if (i < count) *reinterpret_cast<uint4*>(at) = *reinterpret_cast<const uint4*>(stage + stage_index(col + i, word));
}

// Collects a tile's transposed bytes and column sums in dynamic shared memory, and writes them out.
template <int kOutputs, bool kMayGate = true>
struct Collector {
  static constexpr int kMain = kOutputs == 3 ? 2 : 1;
  static constexpr int kBytes = (kOutputs * kStageWords + kMain * kSumWords) * 4;
  const Source& s;
  const Outputs& out;
  const bool summing;
  uint32_t* const stage;
  uint2 transposed[kOutputs][4];

  __device__ Collector(const Source& s, const Outputs& out, bool summing, uint4* memory)
      : s(s), out(out), summing(summing && out.tile_sums), stage(reinterpret_cast<uint32_t*>(memory)) {}

  __device__ bool transposes(int output) const {
    return produces<kMayGate>(s, out, output) && target_of(out, output).col;
  }
  __device__ float* warp_sums(int output) const {
    return reinterpret_cast<float*>(stage + kOutputs * kStageWords) + output * kSumWords;
  }

  // Sums live in shared memory: most layers have no bias, and registers decide how many blocks fit.
  template <class T>
  __device__ void add(int output, bool first, const Vec<T>& values) const {
    if (!summing || output >= kMain) return;
    float v[8];
    values.unpack(v);
    float* sums = warp_sums(output) + threadIdx.x / 32 * kTile + threadIdx.x % 16;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float both = v[j] + __shfl_xor_sync(kWarp, v[j], 16);
      if (threadIdx.x % 32 < 16) sums[j * 16] = first ? both : sums[j * 16] + both;
    }
  }

  __device__ void end_patch(int patch) const {
#pragma unroll
    for (int o = 0; o < kOutputs; ++o)
      if (transposes(o)) stage_patch(stage + o * kStageWords, patch, transposed[o]);
  }

  __device__ void end_tile(const Tile& tile) const {
    if (!summing && !out.main.col && !out.hidden.col) return;
    __syncthreads();
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      if (transposes(o))
        flush_stage(stage + o * kStageWords, target_of(out, o), tile, s.cols, offset_of(s, o),
                    target_of(out, o).col_stride);
      const int col = threadIdx.x;
      if (summing && o < kMain && produces<kMayGate>(s, out, o) && col < kTile && tile.col0 + col < s.cols) {
        float total = 0;
        for (int warp = 0; warp < kTileThreads / 32; ++warp)
          total += warp_sums(o)[warp * kTile + col % 8 * 16 + col / 8];
        out.tile_sums[tile.row0 / kTile * out.main.cols + offset_of(s, o) + tile.col0 + col] = total;
      }
    }
    __syncthreads();
  }
};

}  // namespace fp8
