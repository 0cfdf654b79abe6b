// An FP8 matrix times a few 16-bit columns. The time is that of reading the matrix, so long sums are split among
// blocks.
#include <mma.h>

#include <algorithm>

#include "tile.cuh"

namespace fp8 {
namespace {

using Half = __nv_bfloat16;
constexpr int kSide = 16, kMostRank = 64;  // of the tensor cores' tiles; and that one block serves
constexpr int kBlocks = 3;                 // on a multiprocessor
// Eight more values in a row spread its reads over the banks.
constexpr int kValuesStride = kTile + 8, kThinStride = kMostRank + 8;
constexpr int kSharedBytes = kTile * (kValuesStride + kThinStride) * sizeof(Half);

// A thread's share of a tile: eight columns of every 16th row.
struct Share {
  uint2 bytes[8];
  float scales[8];

  __device__ void load(const ThinGemm& p, int64_t top, int64_t left) {
    const int64_t col = left + Tile::local_col(), step = (p.start + left) / kTile * p.step_stride;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int64_t row = top + threadIdx.x / 16 + 16 * i, at = row * p.stride + p.start + col;
      const bool inside = row < p.rows && col < p.cols;
      bytes[i] = inside ? __ldg(reinterpret_cast<const uint2*>(p.data + at)) : uint2{};
      scales[i] = inside ? __ldg(p.scale + row * p.row_stride + step) : 0.f;
      if (p.mask && inside) {
        const uint2 kept = __ldg(reinterpret_cast<const uint2*>(p.mask + row * p.mask_stride + col));
        bytes[i].x &= kept.x * 0xff, bytes[i].y &= kept.y * 0xff;
      }
    }
  }

  __device__ void store(const ThinGemm& p, Half* values) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Vec<Half> v = p.encoding == Encoding::E4M3 ? dequantized<Half>(bytes[i], scales[i])
                                                       : dequantized<Half, __NV_E5M2>(bytes[i], scales[i]);
      v.store(values, (threadIdx.x / 16 + 16 * i) * kValuesStride + Tile::local_col());
    }
  }
};

// 128 rows by 16 columns of the thin matrix. Neighbouring lanes read neighbouring values, however it lies.
template <class T>
struct ThinShare {
  T values[8];

  __device__ static int row(const ThinGemm& p, int i) {
    return p.thin_strides[0] == 1 ? threadIdx.x % kTile : threadIdx.x / kSide + 16 * i;
  }
  __device__ static int col(const ThinGemm& p, int i) {
    return p.thin_strides[0] == 1 ? threadIdx.x / kTile * 8 + i : threadIdx.x % kSide;
  }

  __device__ void load(const ThinGemm& p, int64_t top, int64_t terms, int left) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int64_t r = top + row(p, i), c = left + col(p, i);
      const auto at = static_cast<const T*>(p.thin) + r * p.thin_strides[0] + c * p.thin_strides[1];
      values[i] = r < terms && c < p.rank ? __ldg(at) : T{};
    }
  }

  __device__ void store(const ThinGemm& p, Half* thin) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) thin[row(p, i) * kThinStride + col(p, i)] = static_cast<float>(values[i]);
  }
};

// A block has 128 lines of the result, of which each warp has 16, for `steps` tiles of the sum.
template <class T, bool kTransposed, int kGroups>
__global__ void __launch_bounds__(kTileThreads, kGroups == 1 ? kBlocks : 2)
    fp8_thin_gemm(const __grid_constant__ ThinGemm p, int steps) {
  using namespace nvcuda::wmma;
  extern __shared__ __align__(32) uint4 memory[];
  Half* const values = reinterpret_cast<Half*>(memory);
  Half* const thin = values + kTile * kValuesStride;
  const int64_t lines = kTransposed ? p.cols : p.rows, terms = kTransposed ? p.rows : p.cols;
  const int64_t line0 = int64_t{blockIdx.x} * kTile, first = int64_t{blockIdx.y} * steps * kTile;
  const int64_t end = min(first + int64_t{steps} * kTile, terms);
  const int warp = threadIdx.x / 32, rank0 = blockIdx.z * kGroups * kSide;

  fragment<accumulator, kSide, kSide, kSide, float> totals[kGroups];
  Share share;
  ThinShare<T> thin_shares[kGroups];
  const auto load = [&](int64_t term) {
    share.load(p, kTransposed ? term : line0, kTransposed ? line0 : term);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) thin_shares[g].load(p, term, terms, rank0 + g * kSide);
  };
#pragma unroll
  for (int g = 0; g < kGroups; ++g) fill_fragment(totals[g], 0.f);
  load(first);
  for (int64_t term = first; term < end; term += kTile) {
    share.store(p, values);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) thin_shares[g].store(p, thin + g * kSide);
    if (term + kTile < end) load(term + kTile);
    __syncthreads();
#pragma unroll 2
    for (int k = 0; k < kTile; k += kSide) {
      fragment<matrix_a, kSide, kSide, kSide, Half, std::conditional_t<kTransposed, col_major, row_major>> left;
      fragment<matrix_b, kSide, kSide, kSide, Half, row_major> right;
      const int at = kTransposed ? k * kValuesStride + warp * kSide : warp * kSide * kValuesStride + k;
      load_matrix_sync(left, values + at, kValuesStride);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        load_matrix_sync(right, thin + k * kThinStride + g * kSide, kThinStride);
        mma_sync(totals[g], left, right, totals[g]);
      }
    }
    __syncthreads();
  }

  constexpr int kRank = kGroups * kSide;
  const auto sums = reinterpret_cast<float*>(memory);
#pragma unroll
  for (int g = 0; g < kGroups; ++g)
    store_matrix_sync(sums + warp * kSide * kRank + g * kSide, totals[g], kRank, mem_row_major);
  __syncthreads();
  for (int i = threadIdx.x; i < kTile * kRank; i += kTileThreads) {
    const int64_t line = line0 + i / kRank, col = rank0 + i % kRank;
    if (line < lines && col < p.rank) p.partials[(blockIdx.y * lines + line) * p.rank + col] = sums[i];
  }
}

template <class T>
__global__ void fp8_thin_gemm_total(const float* partials, int parts, int64_t count, float factor, T* out) {
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at >= count) return;
  float total = 0;
#pragma unroll 4
  for (int part = 0; part < parts; ++part) total += partials[part * count + at];
  out[at] = static_cast<T>(total * factor);
}

}  // namespace

void thin_gemm(ThinGemm p, const std::function<float*(int64_t)>& scratch, cudaStream_t stream) {
  const int64_t lines = p.transposed ? p.cols : p.rows, count = lines * p.rank;
  if (!count) return;
  const bool narrow = p.rank <= kSide;
  const int64_t tiles = ceil_div(lines, kTile), layers = ceil_div(p.rank, narrow ? kSide : kMostRank);
  const int64_t all_steps = std::max<int64_t>(ceil_div(p.transposed ? p.rows : p.cols, kTile), 1);
  // As many blocks as run at once, if that many tiles do not already.
  const int64_t room = std::max<int64_t>(multiprocessors() * (narrow ? kBlocks : 2) / (tiles * layers), 1);
  const int steps = static_cast<int>(ceil_div(all_steps, room)), parts = static_cast<int>(ceil_div(all_steps, steps));
  p.partials = scratch(parts * count);
  with_element(p.thin_element, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kAll = kMostRank / kSide;
    const auto kernel = p.transposed ? (narrow ? fp8_thin_gemm<T, true, 1> : fp8_thin_gemm<T, true, kAll>)
                                     : (narrow ? fp8_thin_gemm<T, false, 1> : fp8_thin_gemm<T, false, kAll>);
    allow_shared_memory(kernel, kSharedBytes);
    kernel<<<dim3(tiles, parts, layers), kTileThreads, kSharedBytes, stream>>>(p, steps);
  });
  with_element(p.element, [&](auto zero) {
    fp8_thin_gemm_total<<<static_cast<unsigned>(ceil_div(count, kTileThreads)), kTileThreads, 0, stream>>>(
        p.partials, parts, count, p.factor, static_cast<decltype(zero)*>(p.out));
  });
  check(cudaGetLastError());
}

}  // namespace fp8
