// The update at a block's exit: one CUDA block per slot rolls its history and sets its scale, in place.
#include "common.cuh"

namespace fp8 {
namespace {

constexpr int kThreads = 128, kPerThread = 8;

// Negative and non-finite values, which only a user's own writes can bring, count as zero.
__device__ inline uint32_t usable_bits(float amax) {
  const uint32_t bits = __float_as_uint(amax);
  return bits < kInfinityBits ? bits : 0;
}

__global__ void __launch_bounds__(kThreads) fp8_update_scales(Update update) {
  const int per_layer = update.forward.slots_per_layer + update.backward.slots_per_layer;
  const int position = blockIdx.x / per_layer, role = blockIdx.x % per_layer;
  const int64_t layer = update.layers ? update.layers[position] : position;
  const bool is_forward = role < update.forward.slots_per_layer;
  const HistoryTable table = is_forward ? update.forward : update.backward;
  const int64_t index = layer * table.slots_per_layer + (is_forward ? role : role - update.forward.slots_per_layer);
  Slot& slot = table.slots[index];
  float* history = table.history + index * table.length;

  const uint32_t newest = max(usable_bits(slot.amax), usable_bits(history[0]));
  if (newest == 0) return;

  uint32_t amax = newest;
  for (int start = 1; start < table.length; start += kThreads * kPerThread) {
    float values[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int row = start + i * kThreads + threadIdx.x;
      values[i] = row < table.length ? history[row] : 0.f;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int row = start + i * kThreads + threadIdx.x;
      amax = max(amax, usable_bits(values[i]));
      if (row > 1 && row < table.length) history[row - 1] = values[i];
    }
  }
  amax = block_max(amax);
  if (threadIdx.x) return;

  if (update.most_recent) amax = newest;
  const uint32_t peak = update.calibrating ? max(usable_bits(slot.peak), newest) : 0;
  const float scale = scale_for(is_forward ? max(amax, peak) : amax, table.target, false);
  history[table.length - 1] = __uint_as_float(newest);
  history[0] = 0;
  slot.scale = scale, slot.scale_inv = __frcp_rn(scale), slot.target = table.target;
  slot.amax = 0, slot.peak = __uint_as_float(peak);
}

}  // namespace

void update_scales(const Update& update, cudaStream_t stream) {
  const int blocks = update.count * (update.forward.slots_per_layer + update.backward.slots_per_layer);
  if (blocks) fp8_update_scales<<<blocks, kThreads, 0, stream>>>(update);
  check(cudaGetLastError());
}

}  // namespace fp8
