// Cross entropy of a chunk of logits: one pass for each row's normaliser, and one that writes the gradient in FP8.
#include <algorithm>
#include <cfloat>

#include "collector.cuh"

namespace fp8 {
namespace {

constexpr int kRowThreads = 256, kAhead = 4;

// What the softmax takes, and its slope apart from the constant factors.
template <bool kCapped>
__device__ inline float2 shaped(const Logits& z, float x) {
  if (!kCapped) return {x * z.inner, 1.f};
  const float t = tanhf(x * z.inner);
  return {t * z.outer, 1.f - t * t};
}

// Each is a maximum, and the sum of exponentials relative to it.
__device__ inline float2 merge_sums(float2 a, float2 b) {
  const float top = fmaxf(a.x, b.x);
  return {top, a.y * exp2_fast((a.x - top) * kLog2E) + b.y * exp2_fast((b.x - top) * kLog2E)};
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kRowThreads) fp8_log_probs(Logits z, float* log_probs, float* normalizers) {
  // Backwards, because what the GEMM wrote last is still in the cache.
  const int64_t row = z.rows - 1 - blockIdx.x;
  float2 seen{-FLT_MAX, 0.f};
  for (int64_t first = threadIdx.x * 8; first < z.classes; first += kRowThreads * 8 * kAhead) {
    Vec<T> raw[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      raw[i].load(z.data, row * z.cols + first + i * kRowThreads * 8, first + i * kRowThreads * 8 < z.classes);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int left = static_cast<int>(z.classes - first) - i * kRowThreads * 8;
      float v[8], top = seen.x;
      raw[i].unpack(v);
#pragma unroll
      for (int j = 0; j < 8; ++j) v[j] = j < left ? shaped<kCapped>(z, v[j]).x : -INFINITY, top = fmaxf(top, v[j]);
      seen = {top, seen.y * exp2_fast((seen.x - top) * kLog2E)};
#pragma unroll
      for (int j = 0; j < 8; ++j) seen.y += exp2_fast((v[j] - top) * kLog2E);
    }
  }
  seen = block_reduce(seen, merge_sums);
  if (threadIdx.x) return;
  const int64_t label = z.labels[row];
  const bool known = label >= 0 && label < z.classes;
  const float logit = known ? static_cast<float>(static_cast<const T*>(z.data)[row * z.cols + label]) : NAN;
  log_probs[row] = shaped<kCapped>(z, logit).x - seen.x - logf(seen.y);
  normalizers[row] = known ? seen.x + logf(seen.y) : NAN;
}

__device__ inline int64_t nearest_class(const Logits& z, int64_t label) {
  return label < 0 ? 0 : label < z.classes ? label : z.classes - 1;
}

// Of one of eight values, which were encoded with E5M2's maximum as their scale.
__device__ inline float lost_in_rounding(const float (&values)[8], uint2 bytes, int which) {
  float exact = 0.f;
#pragma unroll
  for (int j = 0; j < 8; ++j) exact = j == which ? values[j] : exact;  // an index would spill the registers
  const uint32_t byte = (which < 4 ? bytes.x : bytes.y) >> which % 4 * 8 & 0xffu;
  const float rounded = __half2float(__ushort_as_half(byte << 8));  // E5M2 is the upper half of a float16
  return exact - rounded / fp8_max(Encoding::E5M2);
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kTileThreads, 3)
    fp8_softmax_grad(const __grid_constant__ Logits z, const __grid_constant__ Source s,
                     const __grid_constant__ Outputs out, const float* normalizers, const float* weights,
                     float* residuals) {
  extern __shared__ uint4 memory[];
  Collector<1> collector(s, out, true, memory);
  const Tile tile(blockIdx.x, z.cols);
  const int64_t top = tile.row0 + Tile::local_row(0), col = tile.col();
  const int rows = col < z.cols ? static_cast<int>(z.rows - top) : 0, left = static_cast<int>(z.classes - col);
  Vec<T> raw[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) raw[i].load(z.data, (top + i) * z.cols + col, i < rows);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float normalizer = i < rows ? __ldg(normalizers + top + i) : 0.f;
    const float weight = i < rows ? __ldg(weights + top + i) : 0.f;
    const int label = i < rows ? static_cast<int>(nearest_class(z, __ldg(z.labels + top + i)) - col) : -1;
    float v[8];
    raw[i].unpack(v);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float2 logit = shaped<kCapped>(z, v[j]);
      const float probability = exp2_fast((logit.x - normalizer) * kLog2E);
      v[j] = j < left ? ((j == label) - probability) * logit.y * weight : 0.f;
    }
    collector.add(0, i == 0, Vec<float>::pack(v));
    const uint2 bytes = encode(Vec<float>::pack(v), fp8_max(Encoding::E5M2), Encoding::E5M2);
    if (label >= 0 && label < 8) residuals[top + i] = lost_in_rounding(v, bytes, label);
    store_row(s, out.main, 0, tile, i, bytes);
    collector.transposed[0][i % 4] = bytes;
    if (i % 4 == 3) collector.end_patch(i / 4);
  }
  collector.end_tile(tile);
}

template <class From, class To>
__global__ void fp8_rescale(const From* x, const float* factor, int64_t count, To* y) {
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * 8;
  if (first + 8 > count) {
    for (int64_t i = first; i < count; ++i) y[i] = static_cast<To>(static_cast<float>(x[i]) * *factor);
    return;
  }
  Vec<From> raw;
  float v[8];
  raw.load(x, first), raw.unpack(v);
#pragma unroll
  for (int j = 0; j < 8; ++j) v[j] *= *factor;
  Vec<To>::pack(v).store(y, first);
}

}  // namespace

void log_probs(const Logits& z, float* result, float* normalizers, cudaStream_t stream) {
  if (!z.rows) return;
  with_element(z.element, [&](auto zero) {
    const auto kernel = z.outer ? fp8_log_probs<decltype(zero), true> : fp8_log_probs<decltype(zero), false>;
    kernel<<<static_cast<unsigned>(z.rows), kRowThreads, 0, stream>>>(z, result, normalizers);
  });
  check(cudaGetLastError());
}

void softmax_grad(const Logits& z, const float* normalizers, const float* weights, const Outputs& out, float* residuals,
                  cudaStream_t stream) {
  if (!z.rows) return;
  with_element(z.element, [&](auto zero) {
    const auto kernel = z.outer ? fp8_softmax_grad<decltype(zero), true> : fp8_softmax_grad<decltype(zero), false>;
    const Source shape{Producer::Rows, z.element, z.rows, z.cols};
    const auto tiles = static_cast<unsigned>(tile_count(z.rows, z.cols));
    kernel<<<tiles, kTileThreads, Collector<1>::kBytes, stream>>>(z, shape, out, normalizers, weights, residuals);
  });
  check(cudaGetLastError());
}

void rescale(const void* x, Element from, const float* factor, int64_t count, void* y, Element to,
             cudaStream_t stream) {
  if (!count) return;
  with_element(from, [&](auto in) {
    with_element(to, [&](auto out) {
      using From = decltype(in);
      using To = decltype(out);
      const auto blocks = static_cast<unsigned>(ceil_div(count, 8 * kRowThreads));
      const auto kernel = fp8_rescale<From, To>;
      kernel<<<blocks, kRowThreads, 0, stream>>>(static_cast<const From*>(x), factor, count, static_cast<To*>(y));
    });
  });
  check(cudaGetLastError());
}

}  // namespace fp8
