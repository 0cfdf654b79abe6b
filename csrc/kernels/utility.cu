// Small shared pieces: error checks, the FP8 transpose and the sum over partial rows.
#include <string>

#include "collector.cuh"

namespace fp8 {
namespace {

__global__ void __launch_bounds__(kTileThreads)
    fp8_transpose(const uint8_t* data, int64_t rows, int64_t stride, Target target) {
  __shared__ __align__(16) uint32_t stage[kStageWords];
  const Tile tile(gridDim.x - 1 - blockIdx.x, target.cols);
  uint2 patches[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int64_t row = tile.row0 + Tile::local_row(i / 4) + i % 4;
    const bool inside = row < rows && tile.col() < stride;
    patches[i / 4][i % 4] = inside ? __ldg(reinterpret_cast<const uint2*>(data + row * stride + tile.col())) : uint2{};
  }
  stage_patch(stage, 0, patches[0]);
  stage_patch(stage, 1, patches[1]);
  __syncthreads();
  flush_stage(stage, target, tile, target.cols, 0, round_up(rows, 16));
}

// A fixed order of summation keeps bias and norm gradients the same from run to run.
template <class T>
__global__ void fp8_sum_rows(const float* partials, int64_t rows, int64_t cols, T* out) {
  __shared__ float sums[32][33];
  const int64_t col = int64_t{blockIdx.x} * 32 + threadIdx.x;
  float sum = 0;
  if (col < cols) {
#pragma unroll 4
    for (int64_t row = threadIdx.y; row < rows; row += 32) sum += partials[row * cols + col];
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y || col >= cols) return;
  for (int i = 1; i < 32; ++i) sum += sums[i][threadIdx.x];
  out[col] = static_cast<T>(sum);
}

template <class T>
__global__ void fp8_scale_product(Gemm p, const float* product) {
  const int64_t row = blockIdx.y, col = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (col >= p.n) return;
  const float scale = static_cast<const float*>(p.a.scale)[row] * static_cast<const float*>(p.b.scale)[col];
  const float bias = p.bias ? static_cast<float>(static_cast<const T*>(p.bias)[col]) : 0.f;
  static_cast<T*>(p.out)[row * p.n + col] = static_cast<T>(fmaf(product[row * p.n + col], scale, bias));
}

}  // namespace

void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("fp8autocast: CUDA error: ") + cudaGetErrorString(status));
}

int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }
bool has_dependent_launch() { return device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9; }

void transpose_bytes(const uint8_t* data, int64_t rows, int64_t stride, const Target& target, cudaStream_t stream) {
  const int tiles = static_cast<int>(tile_count(rows, target.cols));
  if (tiles) fp8_transpose<<<tiles, kTileThreads, 0, stream>>>(data, rows, stride, target);
  check(cudaGetLastError());
}

void scale_product(const Gemm& p, const float* product, cudaStream_t stream) {
  with_element(p.element, [&](auto zero) {
    const dim3 blocks(ceil_div(p.n, kTileThreads), p.m);
    fp8_scale_product<decltype(zero)><<<blocks, kTileThreads, 0, stream>>>(p, product);
  });
  check(cudaGetLastError());
}

void sum_rows(const float* partials, int64_t rows, int64_t cols, void* out, Element element, cudaStream_t stream) {
  if (!cols) return;
  with_element(element, [&](auto zero) {
    using T = decltype(zero);
    fp8_sum_rows<<<static_cast<unsigned>(ceil_div(cols, 32)), dim3(32, 32), 0, stream>>>(partials, rows, cols,
                                                                                         static_cast<T*>(out));
  });
  check(cudaGetLastError());
}

}  // namespace fp8
