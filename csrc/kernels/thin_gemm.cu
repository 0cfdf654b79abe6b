// An FP8 matrix times a few 16-bit columns. The time is that of reading the matrix, so long sums are split among
// blocks.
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

// A thread's share of a tile: eight columns of every 16th row. `load` only starts its reads, and uses none of them.
struct Share {
  uint2 bytes[8];
  float scales[8];

  // The rows that the thread has, and the place of its first value.
  __device__ static int rows_at(const ThinGemm& p, int64_t& row, int64_t& col) {
    row += threadIdx.x / 16, col += Tile::local_col();
    return col < p.cols ? static_cast<int>(min(p.rows - row, int64_t{kTile})) : 0;
  }

  __device__ void load(const ThinGemm& p, int64_t row, int64_t col) {
    const float* scale = p.scale + (p.start + col) / kTile * p.step_stride;
    const int rows = rows_at(p, row, col);
    const uint8_t* data = p.data + row * p.stride + p.start + col;
    scale += row * p.row_stride;
#pragma unroll
    for (int i = 0; i < 8; ++i, data += 16 * p.stride, scale += 16 * p.row_stride) {
      bytes[i] = 16 * i < rows ? __ldg(reinterpret_cast<const uint2*>(data)) : uint2{};
      scales[i] = 16 * i < rows ? __ldg(scale) : 0.f;
    }
  }

  __device__ void apply_mask(const ThinGemm& p, int64_t row, int64_t col) {
    const int rows = rows_at(p, row, col);
    const uint8_t* mask = p.mask + row * p.mask_stride + col;
#pragma unroll
    for (int i = 0; i < 8; ++i, mask += 16 * p.mask_stride) {
      const uint2 kept = 16 * i < rows ? __ldg(reinterpret_cast<const uint2*>(mask)) : uint2{};
      bytes[i].x &= kept.x * 0xff, bytes[i].y &= kept.y * 0xff;
    }
  }

  template <__nv_fp8_interpretation_t kKind>
  __device__ void store(Half* values) const {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      dequantized<Half, kKind>(bytes[i], scales[i])
          .store(values, (threadIdx.x / 16 + 16 * i) * kValuesStride + Tile::local_col());
  }
};

// Two threads have 16 columns of a row of the thin matrix, which `fp8_thin_gemm_pad` has laid out for them.
__device__ inline int64_t thin_place(int64_t stride) { return threadIdx.x / 2 * stride + threadIdx.x % 2 * 8; }

// The thin matrix in bfloat16, with zeros up to whole tiles.
template <class T>
__global__ void fp8_thin_gemm_pad(const __grid_constant__ ThinGemm p, int64_t terms, int stride, Half* padded) {
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, row = at / stride, col = at % stride;
  const auto from = static_cast<const T*>(p.thin) + row * p.thin_strides[0] + col * p.thin_strides[1];
  padded[at] = row < terms && col < p.rank ? static_cast<float>(*from) : 0.f;
}

// 16 x 16 values from shared memory as four quarters, each of whose rows is named by one lane.
template <bool kTransposes>
__device__ inline uint4 load_square(const Half* row) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  uint4 v;
  if constexpr (kTransposes)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
  return v;
}

// sums[16, 8] += left[16, 16] @ right[16, 8], of which `top` and `bottom` are the halves.
__device__ inline void multiply(float (&sums)[4], uint4 left, uint32_t top, uint32_t bottom) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(top), "r"(bottom));
}

// A block has 128 lines of the result, of which each warp has 16, for `steps` tiles of the sum.
template <bool kTransposed, int kGroups>
__global__ void __launch_bounds__(kTileThreads, kGroups == 1 ? kBlocks : 2)
    fp8_thin_gemm(const __grid_constant__ ThinGemm p, const Half* padded, int stride, int steps) {
  extern __shared__ uint4 memory[];
  Half* const values = reinterpret_cast<Half*>(memory);
  Half* const thin = values + kTile * kValuesStride;
  const int64_t lines = kTransposed ? p.cols : p.rows, terms = kTransposed ? p.rows : p.cols;
  const int64_t line0 = int64_t{blockIdx.x} * kTile, first = int64_t{blockIdx.y} * steps * kTile;
  const int64_t end = min(first + int64_t{steps} * kTile, terms);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank0 = blockIdx.z * kGroups * kSide;

  float totals[2 * kGroups][4] = {};
  Share share;
  Vec<Half> thin_shares[kGroups];
  const auto load = [&](int64_t term) {
    share.load(p, kTransposed ? term : line0, kTransposed ? line0 : term);
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
      thin_shares[g].load(padded + term * stride + rank0 + g * kSide, thin_place(stride));
  };
  load(first);
  for (int64_t term = first; term < end; term += kTile) {
    if (p.mask) share.apply_mask(p, kTransposed ? term : line0, kTransposed ? line0 : term);
    p.encoding == Encoding::E4M3 ? share.store<__NV_E4M3>(values) : share.store<__NV_E5M2>(values);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) thin_shares[g].store(thin + g * kSide, thin_place(kThinStride));
    if (term + kTile < end) load(term + kTile);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTile; k += kSide) {
      const int down = lane % kSide, across = lane / kSide * 8;  // the row of 8 values that this lane names
      const uint4 left =
          kTransposed
              ? load_square<true>(values + (k + across + lane % 8) * kValuesStride + warp * kSide + down / 8 * 8)
              : load_square<false>(values + (warp * kSide + down) * kValuesStride + k + across);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const uint4 right = load_square<true>(thin + (k + down) * kThinStride + g * kSide + across);
        multiply(totals[2 * g], left, right.x, right.y), multiply(totals[2 * g + 1], left, right.z, right.w);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < 8 * kGroups; ++i) {
    const int64_t line = line0 + warp * kSide + lane / 4 + i / 2 % 2 * 8,
                  col = rank0 + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (line < lines && col < p.rank) p.partials[(blockIdx.y * lines + line) * p.rank + col] = totals[i / 4][i % 4];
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
  const int stride = static_cast<int>(layers * (narrow ? kSide : kMostRank));
  const int64_t padded_count = all_steps * kTile * stride;
  const auto padded = reinterpret_cast<Half*>(scratch(padded_count / 2 + parts * count));
  p.partials = reinterpret_cast<float*>(padded + padded_count);
  with_element(p.thin_element, [&](auto zero) {
    fp8_thin_gemm_pad<decltype(zero)><<<static_cast<unsigned>(padded_count / kTileThreads), kTileThreads, 0, stream>>>(
        p, p.transposed ? p.rows : p.cols, stride, padded);
  });
  constexpr int kAll = kMostRank / kSide;
  const auto kernel = p.transposed ? (narrow ? fp8_thin_gemm<true, 1> : fp8_thin_gemm<true, kAll>)
                                   : (narrow ? fp8_thin_gemm<false, 1> : fp8_thin_gemm<false, kAll>);
  allow_shared_memory(kernel, kSharedBytes);
  kernel<<<dim3(tiles, parts, layers), kTileThreads, kSharedBytes, stream>>>(p, padded, stride, steps);
  with_element(p.element, [&](auto zero) {
    fp8_thin_gemm_total<<<static_cast<unsigned>(ceil_div(count, kTileThreads)), kTileThreads, 0, stream>>>(
        p.partials, parts, count, p.factor, static_cast<decltype(zero)*>(p.out));
  });
  check(cudaGetLastError());
}

}  // namespace fp8
