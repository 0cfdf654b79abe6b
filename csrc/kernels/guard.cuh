// The guard: judges a cast's scale by what the cast measured, and records the outcome.
#pragma once

#include "common.cuh"

namespace fp8 {

// What a cast saw. The counts cover the quarter of the values whose row and column agree modulo 4.
struct Measure {
  uint32_t amax_bits;
  float subnormal, nonzero;
  uint32_t finite_bits;  // the amax of the finite values
};

// No magnitude has these bits. They tell the guard that a cached weight was reused.
constexpr uint32_t kSkippedBits = 0xffffffffu;

__device__ inline Measure merge(Measure a, Measure b) {
  return {max(a.amax_bits, b.amax_bits), a.subnormal + b.subnormal, a.nonzero + b.nonzero,
          max(a.finite_bits, b.finite_bits)};
}

__device__ inline Slot& slot_at(const SlotSet& set, int i) {
  return set.table[int64_t{set.layers[i]} * set.slots_per_layer + set.role];
}

struct StoredScale {
  float value;
  bool is_set;
};

// The smallest scale of the layers that share the cast, moved to today's margin and format.
__device__ inline StoredScale stored_scale(const SlotSet& set, float target) {
  StoredScale stored{set.count ? kMaxScale : 1.f, set.count > 0};
  for (int i = 0; i < set.count; ++i) {
    const Slot& slot = slot_at(set, i);
    const bool moved = slot.target > 0 && slot.target != target;
    stored.value = fminf(stored.value, clamp_scale(moved ? slot.scale * __fdiv_rn(target, slot.target) : slot.scale));
    stored.is_set &= slot.target != 0;
  }
  return stored;
}

// By the finite values, so that they are cast as well as ever beside any others.
__device__ inline Status judge(Measure seen, StoredScale stored, float right, Encoding encoding) {
  if (seen.amax_bits == kSkippedBits) return Status::Skipped;
  if (seen.finite_bits == 0) return Status::Clean;
  if (!stored.is_set) return Status::First;
  if (__uint_as_float(seen.finite_bits) * stored.value > 17.f / 16.f * fp8_max(encoding)) return Status::Overflow;
  if (right > 1.25f * stored.value && 8.f * seen.subnormal > seen.nonzero) return Status::Underflow;
  return Status::Clean;
}

__device__ inline void record(const SlotSet& set, float amax, Status status) {
  if (status == Status::Skipped) return;
  for (int i = 0; i < set.count; ++i) {
    Slot& slot = slot_at(set, i);
    atomicAdd(&slot.casts, 1u);
    if (status == Status::Overflow) atomicAdd(&slot.overflows, 1u);
    if (status == Status::Underflow) atomicAdd(&slot.underflows, 1u);
    if (status == Status::NonFinite)
      atomicAdd(&slot.nonfinite, 1u);
    else
      atomicMax(reinterpret_cast<uint32_t*>(&slot.amax), __float_as_uint(amax));
  }
}

}  // namespace fp8
