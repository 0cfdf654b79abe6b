// A scale per row with no transposed copy: one block holds a row, so the data is read once.
#include "producers.cuh"

namespace fp8 {
namespace {

constexpr int kHeld = 4, kMostThreads = 512;

template <class P>
__global__ void __launch_bounds__(kMostThreads)
    fp8_row_cast(const __grid_constant__ Source s, Target target, bool pow2, bool mark_zeros) {
  using Values = Vec<typename P::Value>;
  const int64_t row = gridDim.x - 1 - blockIdx.x, step = blockDim.x * 8, first = threadIdx.x * 8;
  const auto produce = [&](int64_t col, Values(&values)[1]) {
    const P producer(s, row, col);
    producer.compute(s, producer.load(s, row, col, col < s.cols), col < s.cols, values);
  };

  typename P::Raw raw[kHeld];
  Values held[kHeld][1], rest[1];
  Amax<typename P::Value> amax;
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    raw[i] = P(s, row, first + i * step).load(s, row, first + i * step, first + i * step < s.cols);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    P(s, row, first + i * step).compute(s, raw[i], first + i * step < s.cols, held[i]);
    amax.add(held[i][0]);
  }
  // What does not fit in registers is computed twice.
  for (int64_t col = first + kHeld * step; col < s.cols; col += step) produce(col, rest), amax.add(rest[0]);

  const uint32_t bits = block_max(amax.bits());
  const float scale = scale_for(bits, fp8_max(target.encoding), pow2);
  if (threadIdx.x == 0)
    static_cast<float*>(target.row_scale)[row] = mark_zeros && !bits ? 0.f : inverse_for(bits, scale);
  const auto store = [&](int64_t col, const Values& v) {
    if (col < target.row_stride)
      *reinterpret_cast<uint2*>(target.row + row * target.row_stride + col) = encode(v, scale, target.encoding);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) store(first + i * step, held[i][0]);
  for (int64_t col = first + kHeld * step; col < target.row_stride; col += step)
    produce(col, rest), store(col, rest[0]);
}

}  // namespace

void row_cast(const Source& source, const Target& target, bool pow2, cudaStream_t stream, bool mark_zeros) {
  if (!source.rows) return;
  with_producer(source, [&](auto tag) {
    using P = typename decltype(tag)::type;
    if constexpr (P::kOutputs == 1) {
      const int threads = row_threads(source.cols, kHeld, kMostThreads);
      fp8_row_cast<P><<<static_cast<unsigned>(source.rows), threads, 0, stream>>>(source, target, pow2, mark_zeros);
    } else {
      throw std::invalid_argument("fp8autocast: row_cast takes producers with one output");
    }
  });
  check(cudaGetLastError());
}

}  // namespace fp8
