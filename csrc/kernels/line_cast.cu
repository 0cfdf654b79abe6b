// Casts with a scale per row or per block, taken from the data itself.
// A block lies within a tile, so one launch measures and casts, and its second read comes from the cache.
// A row spans tiles, so casting both orientations takes one launch to measure and one to cast.
#include "tile.cuh"

namespace fp8 {
namespace {

constexpr int kChunk = 32, kChunks = kTile / kChunk;
enum class Phase : int { Both, Measure, Cast };

// Per output, orientation (row, column), 32-element chunk and line: first the amax's bits, then the scale's.
template <int kOutputs>
using Lines = uint32_t[kOutputs][2][kChunks][kTile];

// Row maxima, column maxima, then the hidden activation's column maxima.
__device__ inline uint32_t* maximum_at(const Source& s, const Outputs& out, uint32_t* maxima, int o, bool is_col, int64_t line) {
  return maxima + line + (!is_col ? 0 : s.rows + (o == 2 ? out.main.cols : offset_of(s, o)));
}

// Tiles of 128 lines by 4 scales, with the lines interleaved by 32: the layout of Blackwell's MX product.
__device__ inline int64_t blocked_index(int64_t line, int64_t tile, int64_t tiles) {
  return (line / kTile * tiles + tile) * 512 + line % 32 * 16 + line % kTile / 32 * 4;
}

template <class P>
__device__ void measure(const Source& s, const Tile& tile, Lines<P::kOutputs>& lines) {
  float columns[P::kOutputs][8];
  const auto on_row = [&](int patch, int i, const float(&values)[P::kOutputs][8]) {
#pragma unroll
    for (int o = 0; o < P::kOutputs; ++o) {
#pragma unroll
      for (int j = 0; j < 8; ++j) columns[o][j] = max_abs(i ? columns[o][j] : 0.f, values[o][j]);
      if (o == 2) continue;
      uint32_t bits = __float_as_uint(max_abs(0.f, values[o]));
      bits = max(bits, __shfl_xor_sync(kWarp, bits, 1));
      bits = max(bits, __shfl_xor_sync(kWarp, bits, 2));
      if (threadIdx.x % 4 == 0) lines[o][0][Tile::local_col() / kChunk][Tile::local_row(patch) + i] = bits;
    }
  };
  const auto on_patch = [&](int patch) {
    // The two halves of a warp share their columns; each half reports four of the eight.
    const bool upper = threadIdx.x % 32 >= 16;
#pragma unroll
    for (int o = 0; o < P::kOutputs; ++o)
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t low = __float_as_uint(columns[o][j]), high = __float_as_uint(columns[o][j + 4]);
        const uint32_t bits = max(upper ? high : low, __shfl_xor_sync(kWarp, upper ? low : high, 16));
        atomicMax(&lines[o][1][Tile::local_row(patch) / kChunk][Tile::local_col() + upper * 4 + j], bits);
      }
  };
  walk<P>(s, tile, on_row, on_patch);
}

// Each thread turns one line's maxima into scales, and stores their inverses.
__device__ void choose_scales(const Source& s, const Outputs& out, const LineCast& cast, Phase phase, const Tile& tile,
                              int o, uint32_t (&lines)[2][kChunks][kTile]) {
  const Target& target = target_of(out, o);
  const bool is_col = threadIdx.x >= kTile;
  const int local = threadIdx.x % kTile;
  auto& chunks = lines[is_col];
  uint32_t amax = max(max(chunks[0][local], chunks[1][local]), max(chunks[2][local], chunks[3][local]));
  if (cast.granularity == Granularity::Block128x128) amax = block_max(is_col ? amax : 0);

  void* scales = is_col ? target.col_scale : target.row_scale;
  if (!scales) return;
  const int64_t own = (is_col ? tile.col0 : tile.row0) + local, line = own + (is_col ? offset_of(s, o) : 0);
  const bool inside = own < (is_col ? s.cols : s.rows);
  const int64_t line_count = is_col ? target.cols : s.rows;
  const int64_t along = (is_col ? tile.row0 : tile.col0 + offset_of(s, o)) / kTile;
  const int64_t tiles_along = ceil_div(is_col ? s.rows : target.cols, kTile);
  const float top = fp8_max(target.encoding);

  if (cast.granularity == Granularity::Mx) {
    uint32_t exponents = 0;
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t bits = chunks[chunk][local];
      const float scale = scale_for(bits, top, true);
      exponents |= (__float_as_uint(inverse_for(bits, scale)) >> 23) << 8 * chunk;
      chunks[chunk][local] = __float_as_uint(scale);
    }
    static_cast<uint32_t*>(scales)[blocked_index(line, along, tiles_along) / 4] = exponents;
    return;
  }
  if (cast.granularity == Granularity::Row && inside) {
    uint32_t* maximum = maximum_at(s, out, cast.maxima, o, is_col, own);
    if (phase == Phase::Measure) return void(atomicMax(maximum, amax));
    amax = *maximum;
  }
  const float scale = scale_for(amax, top, cast.pow2), inverse = inverse_for(amax, scale);
  for (int chunk = 0; chunk < kChunks; ++chunk) chunks[chunk][local] = __float_as_uint(scale);
  auto inverses = static_cast<float*>(scales);
  if (cast.granularity == Granularity::Row) {
    if (inside && (is_col ? tile.row0 == 0 : tile.col0 == 0 && o == 0)) inverses[line] = inverse;
  } else if (cast.granularity == Granularity::Block1x128) {
    if (inside) inverses[along * line_count + line] = inverse;
  } else {
    // cuBLASLt wants each row of scales padded to a multiple of 4; the last tile fills the padding.
    const int64_t stride = round_up(tiles_along, 4);
    if (local == 0 || (along == tiles_along - 1 && along + local < stride))
      inverses[line / kTile * stride + along + local] = local ? 1.f : inverse;
  }
}

template <class P>
__global__ void __launch_bounds__(kTileThreads, P::kBlocks)
    fp8_line_cast(const __grid_constant__ Source s, const __grid_constant__ Outputs out,
                  const __grid_constant__ LineCast cast, Phase phase) {
  extern __shared__ uint4 memory[];
  __shared__ __align__(16) Lines<P::kOutputs> lines;
  const Tile tile(phase == Phase::Cast ? blockIdx.x : gridDim.x - 1 - blockIdx.x, s.cols);
  for (int i = threadIdx.x; i < sizeof(lines) / 4; i += kTileThreads) reinterpret_cast<uint32_t*>(lines)[i] = 0;
  __syncthreads();
  if (phase != Phase::Cast) measure<P>(s, tile, lines);
  __syncthreads();
#pragma unroll 1
  for (int o = 0; o < P::kOutputs; ++o)
    if (produces(s, out, o)) choose_scales(s, out, cast, phase, tile, o, lines[o]);
  if (phase == Phase::Measure) return;
  __syncthreads();

  Collector<P::kOutputs> collector(s, out, true, memory);
  const auto on_row = [&](int patch, int i, const float(&values)[P::kOutputs][8]) {
    const int row = Tile::local_row(patch) + i, col = Tile::local_col();
#pragma unroll
    for (int o = 0; o < P::kOutputs; ++o) {
      if (!produces(s, out, o)) continue;
      const Target& target = target_of(out, o);
      collector.add(o, patch == 0 && i == 0, values[o]);
      if (o < 2 && target.row) {
        const float scale = __uint_as_float(lines[o][0][col / kChunk][row]);
        store_row(s, target, o, tile.row0 + row, tile.col(), encode(values[o], scale, target.encoding));
      }
      if (target.col) {
        const auto quads = reinterpret_cast<const uint4*>(&lines[o][1][row / kChunk][col]);
        float v[8];
        Vec<float>{{quads[0], quads[1]}}.unpack(v);
#pragma unroll
        for (int j = 0; j < 8; ++j) v[j] = scaled(values[o][j], v[j]);
        collector.transposed[o][i] = encode(v, target.encoding);
      }
    }
  };
  walk<P>(s, tile, on_row, [&](int patch) { collector.end_patch(patch); });
  collector.end_tile(tile);
}

}  // namespace

int64_t line_cast_scratch(const Source& source, const Outputs& out, Granularity granularity) {
  return granularity == Granularity::Row ? source.rows + out.main.cols + source.cols : 0;
}

void line_cast(const Source& source, const Outputs& out, const LineCast& cast, cudaStream_t stream) {
  const int tiles = static_cast<int>(tile_count(source.rows, source.cols));
  if (!tiles) return;
  with_producer(source, [&](auto tag) {
    using P = typename decltype(tag)::type;
    constexpr int kBytes = Collector<P::kOutputs>::kBytes;
    allow_shared_memory(fp8_line_cast<P>, kBytes);
    const bool by_row = cast.granularity == Granularity::Row;
    if (by_row) {
      check(cudaMemsetAsync(cast.maxima, 0, 4 * line_cast_scratch(source, out, cast.granularity), stream));
      fp8_line_cast<P><<<tiles, kTileThreads, 0, stream>>>(source, out, cast, Phase::Measure);
    }
    fp8_line_cast<P><<<tiles, kTileThreads, kBytes, stream>>>(source, out, cast, by_row ? Phase::Cast : Phase::Both);
  });
  check(cudaGetLastError());
}

}  // namespace fp8
