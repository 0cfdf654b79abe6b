// Casts with a scale per row or per block, taken from the data itself.
// A block of threads produces a tile into shared memory once, and then measures and casts it line by line.
// A whole row spans tiles, so that granularity takes one launch to measure and one to cast.
#include "plane.cuh"
#include "tile.cuh"

namespace fp8 {
namespace {

enum class Phase : int { Both, Measure, Cast };
constexpr int kLinesAtOnce = kTileThreads / kLanesPerLine;

// Three planes of float32 would not fit in shared memory, so those outputs are produced one by one.
template <class P>
constexpr int kPlanes = sizeof(typename P::Value) == 2 ? P::kOutputs : 1;

// One output of one tile in one orientation, and where it lies in its matrix.
struct View {
  uint8_t* data;
  void* scales;
  int64_t stride;
  int line_count, first_line, lines;  // of the matrix; the tile's first; how many from there on are real
  int length, start, values;          // the same along a line

  __device__ View(const Source& s, const Target& t, const Tile& tile, int output, bool is_col)
      : data(is_col ? t.col : t.row),
        scales(is_col ? t.col_scale : t.row_scale),
        stride(is_col ? t.col_stride : t.row_stride) {
    const int col0 = offset_of(s, output) + tile.col0, rows = s.rows - tile.row0, cols = s.cols - tile.col0;
    line_count = is_col ? t.cols : s.rows, first_line = is_col ? col0 : tile.row0, lines = is_col ? cols : rows;
    length = is_col ? s.rows : t.cols, start = is_col ? tile.row0 : col0, values = is_col ? rows : cols;
  }

  __device__ int64_t tile_along() const { return static_cast<unsigned>(start) / kTile; }
  __device__ int64_t tiles_along() const { return (static_cast<unsigned>(length) + kTile - 1) / kTile; }
};

// Row maxima, column maxima, then the hidden activation's column maxima.
__device__ inline uint32_t* maxima_of(const Source& s, const Outputs& out, const LineCast& cast, int output,
                                      bool is_col) {
  return cast.maxima + (!is_col ? 0 : s.rows + (output == 2 ? out.main.cols : 0));
}

template <class T>
__device__ uint32_t tile_amax(const Plane<T>& plane) {
  uint32_t bits = 0;
#pragma unroll 1
  for (int row = threadIdx.x / kLanesPerLine; row < kTile; row += kLinesAtOnce) {
    const Share<T> share = plane.row(row);
    bits = max(bits, max(share.amax_bits(0), share.amax_bits(1)));
  }
  return block_max(bits);
}

__device__ inline uint32_t max_with_lane(uint32_t bits, int distance) {
  return max(bits, __shfl_xor_sync(kWarp, bits, distance));
}

// The scale of the 32 values that two lanes share. Exponents go into tiles of 128 lines by 4, with the lines
// interleaved by 32: the layout of Blackwell's MX GEMM.
__device__ inline float mx_scale(const View& view, int local, int half, uint32_t amax, float top) {
  amax = max_with_lane(amax, 1);
  const float scale = scale_for(amax, top, true);
  const int64_t tile = view.first_line / kTile * view.tiles_along() + view.tile_along();
  const int within = local % 32 * 16 + local / 32 * 4 + half * 2 + lane_in_line() / 2;
  if (lane_in_line() % 2 == 0)
    static_cast<uint8_t*>(view.scales)[tile * 512 + within] = __float_as_uint(inverse_for(amax, scale)) >> 23;
  return scale;
}

__device__ inline void store_inverse(const View& view, Granularity granularity, int local, float inverse) {
  const auto inverses = static_cast<float*>(view.scales);
  const int64_t along = view.tile_along(), line = int64_t{view.first_line} + local;
  if (granularity == Granularity::Block128x128) {
    // cuBLASLt wants each row of scales padded to a multiple of 4; the last tile fills the padding.
    const int64_t stride = round_up(view.tiles_along(), 4);
    if (local == 0 || (along == view.tiles_along() - 1 && along + local < stride))
      inverses[view.first_line / kTile * stride + along + local] = local ? 1.f : inverse;
  } else if (local < view.lines && (granularity == Granularity::Block1x128 || view.start == 0)) {
    inverses[along * view.line_count + line] = inverse;
  }
}

template <bool kIsCol, class T>
__device__ inline void cast_lines(const Source& s, const Outputs& out, const LineCast& cast, Phase phase,
                                  const Tile& tile, int output, const Plane<T>& plane, uint32_t whole_tile_amax) {
  const Target& target = target_of(out, output);
  const View view(s, target, tile, output, kIsCol);
  const bool summing = kIsCol && out.tile_sums && output < 2 && phase != Phase::Measure;
  if (!view.data && !summing) return;
  const float top = fp8_max(target.encoding);
#pragma unroll 1
  for (int local = threadIdx.x / kLanesPerLine; local < kTile; local += kLinesAtOnce) {
    const Share<T> share = kIsCol ? plane.column(local) : plane.row(local);
    const int64_t line = int64_t{view.first_line} + local;
    const bool inside = local < view.lines, leads = lane_in_line() == 0;
    if (summing) {
      const float sum = share.line_sum();
      if (inside && leads) out.tile_sums[view.tile_along() * view.line_count + line] = sum;
      if (!view.data) continue;
    }

    float scales[2];
    if (cast.granularity == Granularity::Mx) {
#pragma unroll
      for (int half = 0; half < 2; ++half) scales[half] = mx_scale(view, local, half, share.amax_bits(half), top);
    } else {
      uint32_t amax = whole_tile_amax;
      if (phase == Phase::Cast)
        amax = inside ? maxima_of(s, out, cast, output, kIsCol)[line] : 0;
      else if (cast.granularity != Granularity::Block128x128)
        amax = max_with_lane(max_with_lane(max(share.amax_bits(0), share.amax_bits(1)), 1), 2);
      if (phase == Phase::Measure) {
        if (inside && leads) atomicMax(maxima_of(s, out, cast, output, kIsCol) + line, amax);
        continue;
      }
      scales[0] = scales[1] = scale_for(amax, top, cast.pow2);
      if (leads) store_inverse(view, cast.granularity, local, inverse_for(amax, scales[0]));
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 low = encode(share.runs[half][0], scales[half], target.encoding);
      const uint2 high = encode(share.runs[half][1], scales[half], target.encoding);
      const int at = half * kHalfLine + lane_in_line() * kRun;
      if (inside && at < view.values)
        *reinterpret_cast<uint4*>(view.data + line * view.stride + view.start + at) = {low.x, low.y, high.x, high.y};
    }
  }
}

template <class P>
__global__ void __launch_bounds__(kTileThreads, P::kBlocks)
    fp8_line_cast(const __grid_constant__ Source s, const __grid_constant__ Outputs out,
                  const __grid_constant__ LineCast cast, Phase phase) {
  using T = typename P::Value;
  extern __shared__ uint4 memory[];
  const auto planes = reinterpret_cast<Plane<T>*>(memory);
  // Against the order of the kernel before, because what it touched last is still in the cache.
  const Tile tile(phase == Phase::Cast ? blockIdx.x : gridDim.x - 1 - blockIdx.x, s.cols);
#pragma unroll
  for (int first = 0; first < P::kOutputs; first += kPlanes<P>) {
    if (!produces<kMayHaveGate<P>>(s, out, first)) continue;
    if (first) __syncthreads();
    const auto on_row = [&](int patch, int i, const Vec<T>(&values)[P::kOutputs]) {
#pragma unroll
      for (int plane = 0; plane < kPlanes<P>; ++plane)
        planes[plane].put(Tile::local_row(patch) + i, Tile::local_col(), values[first + plane]);
    };
    walk<P>(s, tile, on_row, [](int) {});
    __syncthreads();
#pragma unroll 1
    for (int plane = 0; plane < kPlanes<P>; ++plane) {
      if (!produces<kMayHaveGate<P>>(s, out, first + plane)) continue;
      const uint32_t amax = cast.granularity == Granularity::Block128x128 ? tile_amax(planes[plane]) : 0;
      cast_lines<false>(s, out, cast, phase, tile, first + plane, planes[plane], amax);
      cast_lines<true>(s, out, cast, phase, tile, first + plane, planes[plane], amax);
    }
  }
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
    constexpr int kBytes = kPlanes<P> * sizeof(Plane<typename P::Value>);
    allow_shared_memory(fp8_line_cast<P>, kBytes);
    const bool by_row = cast.granularity == Granularity::Row;
    if (by_row) {
      check(cudaMemsetAsync(cast.maxima, 0, 4 * line_cast_scratch(source, out, cast.granularity), stream));
      fp8_line_cast<P><<<tiles, kTileThreads, kBytes, stream>>>(source, out, cast, Phase::Measure);
    }
    fp8_line_cast<P><<<tiles, kTileThreads, kBytes, stream>>>(source, out, cast, by_row ? Phase::Cast : Phase::Both);
  });
  check(cudaGetLastError());
}

}  // namespace fp8
