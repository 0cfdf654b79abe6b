// RMSNorm and LayerNorm, forward and backward. A block holds a row in registers.
#include <algorithm>

#include "producers.cuh"

namespace fp8 {
namespace {

constexpr int kForwardVectors = 4, kBackwardVectors = 2;
constexpr int kForwardThreads = kMaxNormWidth / 8 / kForwardVectors,
              kBackwardThreads = kMaxNormWidth / 8 / kBackwardVectors;

__device__ inline int column(int vector) { return (vector * blockDim.x + threadIdx.x) * 8; }
__device__ inline float block_sum(float value) {
  return block_reduce(value, [](float a, float b) { return a + b; });
}

template <class T, class Addend>
__global__ void __launch_bounds__(kForwardThreads)
    fp8_norm_forward(Norm norm, float eps, const void* addend, void* sum, void* y) {
  const int64_t row = int64_t{blockIdx.y} * gridDim.x + blockIdx.x, start = row * norm.cols;
  Vec<T> raw[kForwardVectors];
#pragma unroll
  for (int i = 0; i < kForwardVectors; ++i) raw[i].load(norm.x, start + column(i), column(i) < norm.cols);
  if (addend) {
    Vec<Addend> other[kForwardVectors];
#pragma unroll
    for (int i = 0; i < kForwardVectors; ++i) other[i].load(addend, start + column(i), column(i) < norm.cols);
#pragma unroll
    for (int i = 0; i < kForwardVectors; ++i) {
      raw[i] = raw[i] + other[i].template as<T>();
      if (column(i) < norm.cols) raw[i].store(sum, start + column(i));
    }
  }
  const auto mean_of = [&](auto term) {
    float total = 0, x[8];
#pragma unroll
    for (int i = 0; i < kForwardVectors; ++i) {
      if (column(i) >= norm.cols) continue;
      raw[i].unpack(x);
#pragma unroll
      for (int j = 0; j < 8; ++j) total += term(x[j]);
    }
    return block_sum(total) / norm.cols;
  };
  const float mean = norm.centered ? mean_of([](float x) { return x; }) : 0.f;
  const float2 stats{mean, rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + eps)};
  if (threadIdx.x == 0) norm.stats[row] = stats;
#pragma unroll
  for (int i = 0; i < kForwardVectors; ++i) {
    if (column(i) >= norm.cols) continue;
    const Affine<T> affine(norm.weight, norm.bias, norm.weight_offset, blockIdx.y * norm.cols + column(i), true);
    affine.normalize(raw[i], stats).store(y, start + column(i));
  }
}

// Each block takes every gridDim-th row of its group, reads one row ahead, and keeps its share of the parameters'
// gradients.
template <class T, class Addend, bool kBias>
__global__ void __launch_bounds__(kBackwardThreads)
    fp8_norm_backward(Norm norm, const void* dy, const void* residual_grad, void* dx, void* d_addend,
                      float* weight_partials, float* bias_partials) {
  struct Row {
    Vec<T> x[kBackwardVectors], dy[kBackwardVectors];
    float2 stats;
  };
  const int group_rows = static_cast<int>(norm.rows) / norm.groups, first = blockIdx.y * group_rows;
  const auto read = [&](int64_t row) {
    Row r;
#pragma unroll
    for (int i = 0; i < kBackwardVectors; ++i) {
      const bool inside = row >= first && column(i) < norm.cols;
      r.x[i].load(norm.x, row * norm.cols + column(i), inside), r.dy[i].load(dy, row * norm.cols + column(i), inside);
    }
    r.stats = row >= first ? norm.stats[row] : float2{};
    return r;
  };
  Vec<T> weights[kBackwardVectors];
#pragma unroll
  for (int i = 0; i < kBackwardVectors; ++i)
    weights[i].load(norm.weight, blockIdx.y * norm.cols + column(i), norm.weight && column(i) < norm.cols);
  const float offset = norm.weight ? norm.weight_offset : 1.f;
  float dweight[kBackwardVectors][8] = {}, dbias[kBackwardVectors][8] = {};

  int64_t row = int64_t{first} + group_rows - 1 - blockIdx.x;
  for (Row next = read(row); row >= first; row -= gridDim.x) {
    const Row now = next;
    Vec<T> residual[kBackwardVectors];
#pragma unroll
    for (int i = 0; i < kBackwardVectors; ++i)
      residual[i].load(residual_grad, row * norm.cols + column(i), residual_grad && column(i) < norm.cols);
    next = read(row - gridDim.x);
    float unit[kBackwardVectors][8], grad[kBackwardVectors][8];
    float2 sums{};
#pragma unroll
    for (int i = 0; i < kBackwardVectors; ++i) {
      float weight[8];
      now.x[i].unpack(unit[i]), now.dy[i].unpack(grad[i]), weights[i].unpack(weight);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        unit[i][j] = (unit[i][j] - now.stats.x) * now.stats.y;
        dweight[i][j] += grad[i][j] * unit[i][j];
        if (kBias) dbias[i][j] += grad[i][j];
        grad[i][j] *= weight[j] + offset;
        sums.x += grad[i][j], sums.y += grad[i][j] * unit[i][j];
      }
    }
    sums = block_reduce(sums, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
    const float mean = norm.centered ? sums.x / norm.cols : 0.f, projection = sums.y / norm.cols;
#pragma unroll
    for (int i = 0; i < kBackwardVectors; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) grad[i][j] = (grad[i][j] - mean - unit[i][j] * projection) * now.stats.y;
      const Vec<T> own = Vec<T>::pack(grad[i]);
      if (column(i) >= norm.cols) continue;
      const Vec<T> total = residual_grad ? own + residual[i] : own;
      total.store(dx, row * norm.cols + column(i));
      if constexpr (!std::is_same_v<T, Addend>)
        total.template as<Addend>().store(d_addend, row * norm.cols + column(i));
    }
  }
  const int64_t own = (int64_t{blockIdx.x} * norm.groups + blockIdx.y) * norm.cols;
#pragma unroll
  for (int i = 0; i < kBackwardVectors; ++i) {
    if (column(i) >= norm.cols) continue;
    if (weight_partials) Vec<float>::pack(dweight[i]).store(weight_partials, own + column(i));
    if (kBias) Vec<float>::pack(dbias[i]).store(bias_partials, own + column(i));
  }
}

template <class Body>
void with_elements(const Norm& norm, Body body) {
  with_element(norm.addend_element, [&](auto addend) {
    if (norm.element == norm.addend_element) return body(addend, addend);
    if (norm.element == Element::FP32) return body(float{}, addend);
    throw std::invalid_argument("fp8autocast: only a float32 norm takes an addend of another type");
  });
}

}  // namespace

void norm_forward(const Norm& norm, float eps, const void* addend, void* sum, void* y, cudaStream_t stream) {
  if (!norm.rows) return;
  with_elements(norm, [&](auto zero, auto addend_zero) {
    const int threads = row_threads(norm.cols, kForwardVectors, kForwardThreads);
    fp8_norm_forward<decltype(zero), decltype(addend_zero)>
        <<<dim3(norm.rows / norm.groups, norm.groups), threads, 0, stream>>>(norm, eps, addend, sum, y);
  });
  check(cudaGetLastError());
}

int norm_backward_blocks(const Norm& norm) {
  const int resident = kBackwardThreads / row_threads(norm.cols, kBackwardVectors, kBackwardThreads);
  return static_cast<int>(
      std::min<int64_t>(norm.rows / norm.groups, std::max(multiprocessors() * resident / norm.groups, 1)));
}

void norm_backward(const Norm& norm, const void* dy, const void* residual_grad, void* dx, void* d_addend,
                   float* weight_partials, float* bias_partials, cudaStream_t stream) {
  if (!norm.rows) return;
  with_elements(norm, [&](auto zero, auto addend_zero) {
    using T = decltype(zero);
    using Addend = decltype(addend_zero);
    const auto kernel = bias_partials ? fp8_norm_backward<T, Addend, true> : fp8_norm_backward<T, Addend, false>;
    const int threads = row_threads(norm.cols, kBackwardVectors, kBackwardThreads);
    const dim3 blocks(norm_backward_blocks(norm), norm.groups);
    kernel<<<blocks, threads, 0, stream>>>(norm, dy, residual_grad, dx, d_addend, weight_partials, bias_partials);
  });
  check(cudaGetLastError());
}

}  // namespace fp8
