// Adds the GEMM of a sparse and a dense matrix to a total. Each row is summed in float32, in a fixed order.
#include <algorithm>

#include "common.cuh"

namespace fp8 {
namespace {

constexpr int kMostThreads = 256, kAhead = 8;

// One block for each entry. That of a row's first entry sums the whole row, so no two blocks write to one place.
template <class Dense, class Total>
__global__ void __launch_bounds__(kMostThreads) fp8_add_sparse_gemm(const __grid_constant__ SparseGemm p) {
  const int64_t first = blockIdx.x, row = p.rows[first];
  if (row < 0 || row >= p.total_rows || (first > 0 && p.rows[first - 1] == row)) return;
  for (int64_t at = threadIdx.x * 8; at < p.width; at += blockDim.x * 8) {
    Vec<Total> total;
    total.load(p.total, row * p.width + at);
    float sum[8] = {}, v[8];
    for (int64_t next = first; next < p.entries && p.rows[next] == row; next += kAhead) {
      Vec<Dense> raw[kAhead];
      float values[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int64_t entry = next + i < p.entries ? next + i : next, col = __ldg(p.cols + entry);
        const bool counts = entry == next + i && __ldg(p.rows + entry) == row && col >= 0 && col < p.dense_rows;
        values[i] = counts ? __ldg(p.values + entry) : 0.f;
        raw[i].load(p.dense, counts ? col * p.width + at : 0, counts);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        raw[i].unpack(v);
#pragma unroll
        for (int j = 0; j < 8; ++j) sum[j] += values[i] * v[j];
      }
    }
    total.unpack(v);
#pragma unroll
    for (int j = 0; j < 8; ++j) v[j] += sum[j];
    Vec<Total>::pack(v).store(p.total, row * p.width + at);
  }
}

}  // namespace

void add_sparse_gemm(const SparseGemm& p, cudaStream_t stream) {
  if (!p.entries || !p.width) return;
  const auto threads = static_cast<unsigned>(std::min<int64_t>(p.width / 8, kMostThreads));
  with_element(p.dense_element, [&](auto dense) {
    with_element(p.total_element, [&](auto total) {
      const auto kernel = fp8_add_sparse_gemm<decltype(dense), decltype(total)>;
      kernel<<<static_cast<unsigned>(p.entries), threads, 0, stream>>>(p);
    });
  });
  check(cudaGetLastError());
}

}  // namespace fp8
