// Rotary position embedding of queries and keys in one launch, each perhaps after an RMSNorm over its heads.
// A power of two of neighbouring threads takes a head. Each holds eight columns and the eight that they pair with.
#include <algorithm>

#include "common.cuh"

namespace fp8 {
namespace {

constexpr int kThreads = 256, kWaves = 4;

// The types differ between calls, and the branches cost nothing beside the reads.
__device__ inline void read(const void* base, Element element, int64_t offset, bool inside, float (&v)[8]) {
  if (element == Element::FP32) {
    Vec<float> raw;
    return raw.load(base, offset, inside), raw.unpack(v);
  }
  Vec<__half> raw;
  raw.load(base, offset, inside);
  element == Element::FP16 ? raw.unpack(v) : Vec<__nv_bfloat16>{{raw.quads[0]}}.unpack(v);
}

__device__ inline void round_to(Element element, float (&v)[8]) {
  if (element == Element::BF16) Vec<__nv_bfloat16>::pack(v).unpack(v);
  if (element == Element::FP16) Vec<__half>::pack(v).unpack(v);
}

__device__ inline void write(void* base, Element element, int64_t offset, const float (&v)[8]) {
  if (element == Element::BF16) Vec<__nv_bfloat16>::pack(v).store(base, offset);
  if (element == Element::FP16) Vec<__half>::pack(v).store(base, offset);
  if (element == Element::FP32) Vec<float>::pack(v).store(base, offset);
}

__device__ inline float head_sum(float value, int lanes) {
  for (int distance = lanes / 2; distance; distance /= 2) value += __shfl_xor_sync(kWarp, value, distance);
  return value;
}

// Rounds each GEMM as the unfused model does. Backward turns by the transposed matrix.
__device__ inline void turn(float (&v)[2][8], const float (&cos)[2][8], const float (&sin)[2][8], Element rounding,
                            bool backward) {
  float straight[2][8], across[2][8];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      straight[half][j] = __fmul_rn(v[half][j], cos[half][j]);
      across[half][j] = __fmul_rn(v[1 - half][j], backward ? sin[1 - half][j] : sin[half][j]);
    }
    round_to(rounding, straight[half]), round_to(rounding, across[half]);
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    v[0][j] = backward ? straight[0][j] + across[0][j] : straight[0][j] - across[0][j];
    v[1][j] = backward ? straight[1][j] - across[1][j] : straight[1][j] + across[1][j];
  }
}

template <bool kBackward, bool kNorm>
__global__ void __launch_bounds__(kThreads) fp8_rotary(const __grid_constant__ Rotary r, int lanes) {
  const int side = blockIdx.x >= r.heads[0].blocks, block = blockIdx.x - side * r.heads[0].blocks;
  const Heads& h = r.heads[side];
  const int lane = threadIdx.x % lanes, per_block = kThreads / lanes;
  const bool turns = lane * 16 < r.rotary_dim, has_columns = lane * 16 < r.width, normed = kNorm && h.weight;
  const int cols[2] = {turns ? lane * 8 : lane * 16, turns ? lane * 8 + r.rotary_dim / 2 : lane * 16 + 8};
  float weight[2][8], dweight[2][8] = {};
  if (normed) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      read(h.weight, h.x.element, cols[half], has_columns, weight[half]);
#pragma unroll
      for (int j = 0; j < 8; ++j) weight[half][j] += h.weight_offset;
    }
  }

  const uint32_t count = h.sizes[0] * h.sizes[1] * h.sizes[2];
  for (uint32_t first = block * per_block; first < count; first += h.blocks * per_block) {
    const uint32_t head = first + threadIdx.x / lanes, outer = head / h.sizes[2];
    const uint32_t index[3] = {outer / h.sizes[1], outer % h.sizes[1], head % h.sizes[2]};
    const auto at = [&](const Strided& t) {
      return index[0] * t.strides[0] + index[1] * t.strides[1] + index[2] * t.strides[2];
    };
    const bool inside = head < count && has_columns;
    const Strided& source = kBackward ? h.dy : h.x;
    float v[2][8], cos[2][8], sin[2][8], unit[2][8], rstd = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int table_col = r.half_tables ? cols[0] : cols[half];
      read(source.data, source.element, at(source) + cols[half], inside, v[half]);
      read(h.cos.data, h.cos.element, at(h.cos) + table_col, inside && turns, cos[half]);
      read(h.sin.data, h.sin.element, at(h.sin) + table_col, inside && turns, sin[half]);
      if (kBackward && normed) read(h.x.data, h.x.element, at(h.x) + cols[half], inside, unit[half]);
    }
    if (normed) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (!kBackward) unit[i / 8][i % 8] = v[i / 8][i % 8];
        squares += unit[i / 8][i % 8] * unit[i / 8][i % 8];
      }
      rstd = rsqrtf(head_sum(squares, lanes) / r.width + h.eps);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        unit[i / 8][i % 8] = inside ? __fmul_rn(unit[i / 8][i % 8], rstd) : 0.f;
        if (!kBackward) v[i / 8][i % 8] = __fmul_rn(unit[i / 8][i % 8], weight[i / 8][i % 8]);
      }
      if (!kBackward) round_to(h.x.element, v[0]), round_to(h.x.element, v[1]);
    }
    if (turns) turn(v, cos, sin, h.cos.element, kBackward);
    if (kBackward && normed) {
      round_to(h.x.element, v[0]), round_to(h.x.element, v[1]);
      float projection = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& grad = v[i / 8][i % 8];
        dweight[i / 8][i % 8] += grad * unit[i / 8][i % 8];
        grad *= weight[i / 8][i % 8], projection += grad * unit[i / 8][i % 8];
      }
      projection = head_sum(projection, lanes) / r.width;
#pragma unroll
      for (int i = 0; i < 16; ++i) v[i / 8][i % 8] = (v[i / 8][i % 8] - unit[i / 8][i % 8] * projection) * rstd;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (inside) write(h.out, h.out_element, int64_t{head} * r.width + cols[half], v[half]);
  }

  if constexpr (kBackward && kNorm) {
    __shared__ float shares[kThreads * 16];  // a row for each of the block's heads
    if (!h.weight_partials) return;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (has_columns) shares[threadIdx.x / lanes * r.width + cols[i / 8] + i % 8] = dweight[i / 8][i % 8];
    __syncthreads();
    for (int col = threadIdx.x; col < r.width; col += kThreads) {
      float total = 0;
      for (int row = 0; row < per_block; ++row) total += shares[row * r.width + col];
      h.weight_partials[block * r.width + col] = total;
    }
  }
}

int lanes_for(int width) {
  int lanes = 1;
  while (lanes * 16 < width) lanes *= 2;
  return lanes;
}

}  // namespace

int rotary_blocks(int64_t heads, int width, bool keeps_sums) {
  const int64_t blocks = ceil_div(heads, kThreads / lanes_for(width));
  return static_cast<int>(keeps_sums ? std::min<int64_t>(blocks, multiprocessors() * 2 * kWaves) : blocks);
}

void rotary(const Rotary& r, bool backward, cudaStream_t stream) {
  const bool normed = r.heads[0].weight || r.heads[1].weight;
  const auto kernel = backward ? (normed ? fp8_rotary<true, true> : fp8_rotary<true, false>)
                               : (normed ? fp8_rotary<false, true> : fp8_rotary<false, false>);
  const int blocks = r.heads[0].blocks + r.heads[1].blocks;
  if (blocks) kernel<<<blocks, kThreads, 0, stream>>>(r, lanes_for(r.width));
  check(cudaGetLastError());
}

}  // namespace fp8
