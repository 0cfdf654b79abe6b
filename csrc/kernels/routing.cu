// The element-wise work around a mixture of experts' products.
#include "producers.cuh"

namespace fp8 {
namespace {

constexpr int kThreads = 256, kAhead = 4;

// A thread sums eight columns of one token's rows, always in the order of its choices.
template <class From, class To>
__global__ void __launch_bounds__(kThreads) fp8_combine(const Combine c) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, token = index / (c.cols / 8);
  const int64_t col = (index - token * (c.cols / 8)) * 8;
  if (token >= c.tokens) return;
  float total[8] = {};
  for (int first = 0; first < c.choices; first += kAhead) {
    Vec<From> raw[kAhead];
    float weights[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int64_t slot = token * c.choices + first + i, row = first + i < c.choices ? __ldg(c.places + slot) : -1;
      const bool routed = row >= 0 && row < c.rows;
      raw[i].load(c.matrix, row * c.cols + col, routed);
      weights[i] = routed && c.weights ? __ldg(c.weights + slot) : 1.f;
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      float v[8];
      raw[i].unpack(v);
#pragma unroll
      for (int j = 0; j < 8; ++j) total[j] += __fmul_rn(v[j], weights[i]);
    }
  }
  Vec<To>::pack(total).store(c.out, token * c.cols + col);
}

// A warp takes a row.
template <class T>
__global__ void __launch_bounds__(kThreads) fp8_routed_grad(const __grid_constant__ Source s, const RoutedGrad g) {
  const int64_t row = s.rows - 1 - (int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32);
  if (row < 0) return;
  const ActivatedGrad<T> producer(s, row, 0);
  const float weight = g.weights[row], inverse = g.hidden ? g.hidden_scale_inv[row] : 0.f;
  const float scale = inverse ? __frcp_rn(inverse) : 1.f;
  float dot = 0;
#pragma unroll 2
  for (int64_t col = threadIdx.x % 32 * 8; col < s.cols; col += 32 * 8) {
    const auto raw = producer.load(s, row, col, true);
    Vec<T> values[3];
    float hidden[8], grad[8];
    producer.compute(s, raw, true, values);
    values[2].unpack(hidden), raw.grad.unpack(grad);
#pragma unroll
    for (int j = 0; j < 8; ++j) dot += hidden[j] * grad[j], grad[j] *= weight;
    Vec<T>::pack(grad).store(g.weighted, row * s.cols + col);
    if (g.hidden) *reinterpret_cast<uint2*>(g.hidden + row * s.cols + col) = encode(values[2], scale, Encoding::E4M3);
  }
#pragma unroll
  for (int distance = 16; distance; distance /= 2) dot += __shfl_xor_sync(kWarp, dot, distance);
  if (threadIdx.x % 32 == 0) g.d_weights[row] = dot;
}

}  // namespace

void combine(const Combine& c, cudaStream_t stream) {
  if (!c.tokens || !c.cols) return;
  with_element(c.element, [&](auto from) {
    with_element(c.out_element, [&](auto to) {
      const auto kernel = fp8_combine<decltype(from), decltype(to)>;
      kernel<<<static_cast<unsigned>(ceil_div(c.tokens * (c.cols / 8), kThreads)), kThreads, 0, stream>>>(c);
    });
  });
  check(cudaGetLastError());
}

void routed_grad(const Source& s, const RoutedGrad& g, cudaStream_t stream) {
  if (!s.rows) return;
  with_element(s.element, [&](auto zero) {
    const auto blocks = static_cast<unsigned>(ceil_div(s.rows, kThreads / 32));
    fp8_routed_grad<decltype(zero)><<<blocks, kThreads, 0, stream>>>(s, g);
  });
  check(cudaGetLastError());
}

}  // namespace fp8
