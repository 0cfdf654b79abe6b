// Sorts tokens by expert, copies them into that order, and sums their results back.
#include "collector.cuh"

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

template <class T>
__global__ void fp8_take(const T* values, int64_t size, const int32_t* places, const float* factors, int64_t count,
                         float* out) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, place = at < count ? places[at] : -1;
  if (at >= count) return;
  out[at] = place >= 0 && place < size ? static_cast<float>(values[place]) * (factors ? factors[at] : 1.f) : 0.f;
}

// A block serves one expert, and each of its warps one run of the slots. The block after the experts' serves the
// slots that are skipped. Calls visit(slot, ballot, mine) for each 32 slots.
template <class Visit>
__device__ void walk_slots(const Route& r, Visit visit) {
  const int64_t run = round_up(ceil_div(r.slot_count, kRouteWarps), 32), first = threadIdx.x / 32 * run;
  const int64_t end = first + run < r.slot_count ? first + run : r.slot_count;
  for (int64_t at = first; at < end; at += 32 * kAhead) {
    bool mine[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int64_t slot = at + 32 * i + threadIdx.x % 32, chosen = slot < end ? __ldg(r.chosen + slot) : 0;
      mine[i] = slot < end && (chosen >= 0 && chosen < r.expert_count ? chosen : r.expert_count) == blockIdx.x;
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      visit(static_cast<int>(at) + 32 * i + threadIdx.x % 32, __ballot_sync(kWarp, mine[i]), mine[i]);
  }
}

__global__ void __launch_bounds__(32 * kRouteWarps) fp8_count_slots(const Route r) {
  int count = 0;
  walk_slots(r, [&](int, unsigned ballot, bool) { count += __popc(ballot); });
  if (threadIdx.x % 32 == 0) r.counts[blockIdx.x * kRouteWarps + threadIdx.x / 32] = count;
}

__global__ void __launch_bounds__(32 * kRouteWarps) fp8_place_slots(const Route r) {
  const int expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const bool skipped = expert == r.expert_count;
  int tiles_before = 0;
  for (int other = warp; other < expert; other += kRouteWarps)
    tiles_before += ceil_div(__reduce_add_sync(kWarp, r.counts[other * kRouteWarps + lane]), kTile);
  const int start = block_reduce(lane ? 0 : tiles_before, [](int a, int b) { return a + b; });
  const int own = skipped ? 0 : r.counts[expert * kRouteWarps + lane], count = __reduce_add_sync(kWarp, own);

  int next = start * kTile + __reduce_add_sync(kWarp, lane < warp ? own : 0);
  walk_slots(r, [&](int slot, unsigned ballot, bool mine) {
    const int row = next + __popc(ballot & ((1u << lane) - 1));
    next += __popc(ballot);
    if (mine) r.rows[slot] = skipped ? -1 : row;
    if (mine && !skipped) r.slots[row] = slot, r.tokens[row] = slot / r.choices;
  });

  const int end = skipped ? r.tile_count : start + ceil_div(count, kTile);
  for (int row = start * kTile + count + threadIdx.x; row < end * kTile; row += blockDim.x)
    r.slots[row] = r.tokens[row] = -1;
  for (int tile = start + threadIdx.x; tile < end; tile += blockDim.x) r.experts[tile] = skipped ? -1 : expert;
  if (threadIdx.x == 0) r.starts[expert] = start;
}

__global__ void __launch_bounds__(kTileThreads)
    fp8_gather_bytes(const __grid_constant__ Source s, const Target target) {
  __shared__ uint4 memory[kStageWords / 4];
  const Tile tile(blockIdx.x, s.cols);
  const int64_t top = tile.row0 + Tile::local_row(0), col = tile.col();
  uint2 bytes[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int64_t place = top + i < s.rows ? __ldg(static_cast<const int32_t*>(s.parts[1]) + top + i) : -1;
    const auto at = static_cast<const uint8_t*>(s.parts[0]) + place * s.strides[0] + col;
    const bool found = place >= 0 && place < s.gathered_rows && col < s.cols;
    bytes[i / 4][i % 4] = found ? __ldg(reinterpret_cast<const uint2*>(at)) : uint2{};
  }
  if (target.row) {
#pragma unroll
    for (int i = 0; i < 8; ++i) store_row(s, target, 0, tile, i, bytes[i / 4][i % 4]);
    return;
  }
  const auto stage = reinterpret_cast<uint32_t*>(memory);
  stage_patch(stage, 0, bytes[0]), stage_patch(stage, 1, bytes[1]);
  __syncthreads();
  flush_stage(stage, target, tile, s.cols, 0, target.col_stride);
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

void take(const void* values, Element element, int64_t size, const int32_t* places, const float* factors, int64_t count,
          float* out, cudaStream_t stream) {
  if (!count) return;
  with_element(element, [&](auto zero) {
    fp8_take<<<static_cast<unsigned>(ceil_div(count, kThreads)), kThreads, 0, stream>>>(
        static_cast<const decltype(zero)*>(values), size, places, factors, count, out);
  });
  check(cudaGetLastError());
}

void route(const Route& r, cudaStream_t stream) {
  fp8_count_slots<<<r.expert_count, 32 * kRouteWarps, 0, stream>>>(r);
  fp8_place_slots<<<r.expert_count + 1, 32 * kRouteWarps, 0, stream>>>(r);
  check(cudaGetLastError());
}

void gather_bytes(const Source& s, const Target& target, cudaStream_t stream) {
  const auto tiles = static_cast<unsigned>(tile_count(s.rows, s.cols));
  if (tiles) fp8_gather_bytes<<<tiles, kTileThreads, 0, stream>>>(s, target);
  check(cudaGetLastError());
}

}  // namespace fp8
