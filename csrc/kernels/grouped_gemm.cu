// The GEMMs of all experts at once, on Hopper. Each block stays on its multiprocessor and takes tile after tile,
// whose expert it looks up. One warp loads the operands, and two groups of four multiply 64 rows each.
#include <string>

#include "hopper.cuh"

namespace fp8 {
namespace {

constexpr int kWorkers = 8, kThreads = 32 * (kWorkers + 1);  // in warps, beside the one that loads
constexpr int kWarpRows = kTile / kWorkers;
constexpr int kOperandBytes = 192 << 10, kOutBytes = kWarpRows * kLineBytes;  // a warp has two of the latter
constexpr int kAlignment = 1024, kSharedBytes = kAlignment + kOperandBytes + 2 * kWorkers * kOutBytes + 128;

struct Maps {
  CUtensorMap a, b, out;
};

// With block scales a thread holds a step's sums beside the total, so its tile is half as wide.
template <bool kInBlocks>
constexpr int kWidth = kInBlocks ? kTile : 2 * kTile;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One tile of the result. Its sum goes in steps of 128 terms.
struct Work {
  int matrix = 0, row, col, b_row, b_col = 0, first = 0, end = 0;

  __device__ Work(const GroupedGemm& p, int index, int width) {
    constexpr int kNeighbours = 8;  // rows of tiles that run together, and so share their loads of b
    const int down = (p.m + kTile - 1) / kTile, across = (p.n + width - 1) / width;
    matrix = index / (down * across), index -= matrix * down * across;
    const int top = index / (kNeighbours * across) * kNeighbours, height = min(down - top, kNeighbours);
    index -= top * across;
    row = (top + index % height) * kTile, b_row = col = index / height * width;
    if (p.stacking == Stacking::SummedRows) {
      first = __ldg(p.starts + matrix), end = __ldg(p.starts + matrix + 1);
    } else if (const int expert = __ldg(p.experts + row / kTile); expert >= 0 && expert < p.count) {
      // Past an expert's end lie its neighbour's values, which meet zeros in a or are not stored.
      if (p.stacking == Stacking::BByRows) b_row += expert * p.n;
      if (p.stacking == Stacking::BByColumns) b_col = expert * p.k;
      end = (p.k + kTile - 1) / kTile;
    }
    first = __shfl_sync(kWarp, first, 0), end = __shfl_sync(kWarp, end, 0);  // tells the compiler that lanes agree
  }
};

// The ring of operand tiles. The loader and each worker go round it, with a count of their own.
template <int kColumns>
struct Ring {
  static constexpr int kBytes = (kTile + kColumns) * kLineBytes, kStages = kOperandBytes / kBytes;
  uint32_t tiles, barriers, stage = 0, round = 0;

  __device__ uint32_t a() const { return tiles + stage * kBytes; }
  __device__ uint32_t b() const { return a() + kTile * kLineBytes; }
  __device__ Barrier filled() const { return {barriers + stage * 16}; }
  __device__ Barrier emptied() const { return {barriers + stage * 16 + 8}; }
  __device__ void advance() {
    if (++stage == kStages) stage = 0, ++round;
  }
};

__device__ inline float scale_at(const Operand& x, int rows, int cols, int row, int step) {
  const auto scales = static_cast<const float*>(x.scale);
  row = min(row, rows - 1), step = min(step, (cols - 1) / kTile);
  if (x.granularity == Granularity::Block128x128)
    return __ldg(scales + row / kTile * round_up(ceil_div(cols, kTile), 4) + step);
  if (x.granularity == Granularity::Block1x128) return __ldg(scales + int64_t{step} * rows + row);
  if (x.granularity == Granularity::Row) return __ldg(scales + row);
  return __frcp_rn(__ldg(&static_cast<const Stats*>(x.scale)->scale));  // finite, even if some of the values are not
}

// The inverse scales of one step for a thread's sums, which lie as start_wgmma says.
struct Factors {
  const GroupedGemm& p;
  const int col, step;
  float rows[2], columns;

  __device__ Factors(const GroupedGemm& p, const Work& work, int step)
      : p(p), col(work.b_row + threadIdx.x % 4 * 2), step(work.b_col / kTile + step) {
    const int row = work.row + threadIdx.x / 32 * kWarpRows + threadIdx.x % 32 / 4;
    for (int i = 0; i < 2; ++i) rows[i] = scale_at(p.a, p.m, p.k, row + 8 * i, step);
    columns = scale_at(p.b, p.b_rows, p.b_cols, col, this->step);
  }

  // Calls use(i, the scaled sums[i]). One factor after the other, since their GEMM may underflow.
  template <int kCount, class Use>
  __device__ void apply(const float (&sums)[kCount], Use use) const {
    if (p.b.granularity == Granularity::Tensor || p.b.granularity == Granularity::Block128x128) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) use(i, sums[i] * rows[i / 2 % 2] * columns);
      return;
    }
    // Widths are multiples of 16, so a pair of scales is aligned and lies inside or outside as a whole.
    const auto scales =
        static_cast<const float*>(p.b.scale) +
        (p.b.granularity == Granularity::Row ? 0 : int64_t{min(step, (p.b_cols - 1) / kTile)} * p.b_rows);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair = __ldg(reinterpret_cast<const float2*>(scales + min(col + 2 * i, p.b_rows - 2)));
#pragma unroll
      for (int j = 0; j < 4; ++j) use(i + j, sums[i + j] * rows[j / 2] * (j % 2 ? pair.y : pair.x));
    }
  }
};

// A warp's rows leave through its two buffers in turn, 128 bytes of each row at a time.
template <class T, int kCount>
__device__ inline void write(const float (&total)[kCount], const GroupedGemm& p, const CUtensorMap& map,
                             const Work& work, uint32_t buffers) {
  constexpr int kColumns = kLineBytes / sizeof(T);
  const int lane = threadIdx.x % 32, row = work.row + threadIdx.x / 32 * kWarpRows;
#pragma unroll
  for (int part = 0; part < 2 * kCount / kColumns; ++part) {
    const uint32_t buffer = buffers + part % 2 * kOutBytes;
    if (lane == 0) wait_until_all_but_one_store_has_read();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const float left = total[part * kColumns / 2 + i], right = total[part * kColumns / 2 + i + 1];
      const uint32_t at = buffer + swizzled(lane / 4 + i / 2 % 2 * 8, (i / 4 * 8 + lane % 4 * 2) * sizeof(T));
      if constexpr (sizeof(T) == 4) {
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at), "f"(left), "f"(right) : "memory");
      } else {
        const uint32_t pair = Vec<T>::pack({left, right}).word(0);
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(pair) : "memory");
      }
    }
    publish();
    __syncwarp();
    if (lane == 0) store_tile(buffer, map, work.matrix, row, work.col + part * kColumns);
  }
}

// A thread has no registers for a second total, so earlier parts wait in memory of its own, which stays in the cache.
template <int kCount>
__device__ inline void carry(float (&total)[kCount], float4* earlier, bool has_earlier, bool has_later) {
  constexpr int kStride = 32 * kWorkers;
  earlier += blockIdx.x * (kCount / 4 * kStride) + threadIdx.x;
  if (has_earlier) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 sums = __ldcg(earlier + i / 4 * kStride);
      total[i] += sums.x, total[i + 1] += sums.y, total[i + 2] += sums.z, total[i + 3] += sums.w;
    }
  }
  if (has_later) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      __stcg(earlier + i / 4 * kStride, make_float4(total[i], total[i + 1], total[i + 2], total[i + 3]));
  }
}

// Steps [first, end) of the tile's sum, scaled.
template <Encoding kA, Encoding kB, bool kInBlocks, int kCount>
__device__ inline void sum(float (&total)[kCount], const GroupedGemm& p, const Work& work, int first, int end,
                           Ring<2 * kCount>& ring) {
  const uint32_t own_rows = __shfl_sync(kWarp, threadIdx.x / 128, 0) * 64 * kLineBytes;
  const bool leads = threadIdx.x % 32 == 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] = 0;
  if (first >= end) return;
  if constexpr (kInBlocks) {
    float sums[kCount];
    for (int step = first; step < end; ++step, ring.advance()) {
      const Factors factors(p, work, step);
      ring.filled().wait(ring.round);
      start_wgmma<kA, kB>(sums, ring.a() + own_rows, ring.b(), false);
      wait_for_wgmmas(sums);
      if (leads) ring.emptied().arrive();
      if (p.b.granularity == Granularity::Block128x128) {  // the common case, at one instruction for each sum
        const float both[] = {factors.rows[0] * factors.columns, factors.rows[1] * factors.columns};
#pragma unroll
        for (int i = 0; i < kCount; ++i) total[i] += sums[i] * both[i / 2 % 2];
      } else {
        factors.apply(sums, [&](int i, float value) { total[i] += value; });
      }
    }
  } else {
    const Factors factors(p, work, 0);
    Barrier before{};
    for (int step = first; step < end; ++step, ring.advance()) {
      ring.filled().wait(ring.round);
      start_wgmma<kA, kB>(total, ring.a() + own_rows, ring.b(), true);
      wait_for_all_but_one_wgmma();
      if (leads && step > first) before.arrive();
      before = ring.emptied();
    }
    wait_for_wgmmas(total);
    if (leads) before.arrive();
    factors.apply(total, [&](int i, float value) { total[i] = value; });
  }
}

#endif

template <Encoding kA, Encoding kB, bool kInBlocks>
__global__ void __launch_bounds__(kThreads, 1)
    fp8_grouped_gemm(const __grid_constant__ GroupedGemm p, const __grid_constant__ Maps maps, int tiles,
                     float4* parts) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 memory[];
  const auto start = static_cast<uint32_t>(round_up(__cvta_generic_to_shared(memory), kAlignment));
  const int warp = __shfl_sync(kWarp, threadIdx.x / 32, 0);
  Ring<kWidth<kInBlocks>> ring{start, start + kOperandBytes + 2 * kWorkers * kOutBytes};
  if (threadIdx.x == 0) {
    for (auto one = ring; one.round == 0; one.advance()) one.filled().init(1), one.emptied().init(kWorkers);
    publish();
  }
  __syncthreads();

  if (warp == kWorkers) {
    for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
      const Work work(p, index, kWidth<kInBlocks>);
      for (int step = work.first; step < work.end; ++step, ring.advance()) {
        if (threadIdx.x % 32) continue;
        ring.emptied().wait(ring.round + 1);  // of the round before, which a new barrier counts as past
        ring.filled().announce(ring.kBytes);
        load_tile(ring.a(), maps.a, work.row, step * kTile, ring.filled());
        load_tile(ring.b(), maps.b, work.b_row, work.b_col + step * kTile, ring.filled());
      }
    }
    return;
  }
  const uint32_t buffers = start + kOperandBytes + 2 * warp * kOutBytes;
  const int most = parts ? kTermsAtOnce / kTile : 1 << 24;
  for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
    const Work work(p, index, kWidth<kInBlocks>);
    int first = work.first;
    do {
      float total[kWidth<kInBlocks> / 2];
      sum<kA, kB, kInBlocks>(total, p, work, first, min(first + most, work.end), ring);
      const bool has_later = first + most < work.end;
      if constexpr (!kInBlocks) carry(total, parts, first > work.first, has_later);
      if (has_later) continue;
      if (p.element == Element::BF16) write<__nv_bfloat16>(total, p, maps.out, work, buffers);
      if (p.element == Element::FP16) write<__half>(total, p, maps.out, work, buffers);
      if (p.element == Element::FP32) write<float>(total, p, maps.out, work, buffers);
    } while ((first += most) < work.end);
  }
  if (threadIdx.x % 32 == 0) wait_for_stores();
#endif
}

// Of `matrices` matrices, or of a single one if that is zero, in tiles of `height` rows by 128 bytes.
CUtensorMap map_of(const void* data, Element element, uint64_t matrices, uint64_t rows, uint64_t cols,
                   uint32_t height) {
  static const auto encode = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault));
    if (!found) throw std::runtime_error("fp8autocast: this CUDA driver has no tensor maps; update it");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  const auto type = element == Element::BF16   ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                    : element == Element::FP16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                    : element == Element::FP32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                               : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const uint32_t size = element == Element::FP32 ? 4 : type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 2;
  const cuuint64_t sizes[] = {cols, rows, matrices}, strides[] = {cols * size, rows * cols * size};
  const cuuint32_t tile[] = {kLineBytes / size, height, 1}, ones[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, type, matrices ? 3 : 2, const_cast<void*>(data), sizes, strides, tile, ones,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("fp8autocast: CUDA refused a tensor map, with error " + std::to_string(status));
  return map;
}

template <bool kInBlocks>
void launch(const GroupedGemm& p, const std::function<float*(int64_t)>& scratch, cudaStream_t stream) {
  constexpr auto kE4M3 = Encoding::E4M3, kE5M2 = Encoding::E5M2;
  const auto kernel = p.a.encoding == kE5M2   ? fp8_grouped_gemm<kE5M2, kE4M3, kInBlocks>
                      : p.b.encoding == kE5M2 ? fp8_grouped_gemm<kE4M3, kE5M2, kInBlocks>
                                              : fp8_grouped_gemm<kE4M3, kE4M3, kInBlocks>;
  // First, since it also gives a new thread the context that tensor maps need.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  const int matrices = p.stacking == Stacking::SummedRows ? p.count : 1;
  const int tiles = static_cast<int>(matrices * ceil_div(p.m, kTile) * ceil_div(p.n, kWidth<kInBlocks>));
  const Maps maps{map_of(p.a.data, Element::E4M3, 0, p.m, p.k, kTile),
                  map_of(p.b.data, Element::E4M3, 0, p.b_rows, p.b_cols, kWidth<kInBlocks>),
                  map_of(p.out, p.element, matrices, p.m, p.n, kWarpRows)};
  const int blocks = std::min(tiles, multiprocessors());
  const bool in_parts = !kInBlocks && !p.fast_accum && p.k > kTermsAtOnce;
  float* parts = in_parts ? scratch(int64_t{blocks} * kTile * kWidth<kInBlocks>) : nullptr;
  kernel<<<blocks, kThreads, kSharedBytes, stream>>>(p, maps, tiles, reinterpret_cast<float4*>(parts));
}

}  // namespace

void grouped_gemm(const GroupedGemm& p, bool in_blocks, const std::function<float*(int64_t)>& scratch,
                  cudaStream_t stream) {
  in_blocks ? launch<true>(p, scratch, stream) : launch<false>(p, scratch, stream);
  check(cudaGetLastError());
}

}  // namespace fp8
