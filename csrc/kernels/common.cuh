// Eight-element vectors, FP8 encoding and reductions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <stdexcept>
#include <type_traits>

#include "api.h"

namespace fp8 {

constexpr unsigned kWarp = 0xffffffffu;
constexpr uint32_t kInfinityBits = 0x7f800000u;
// Within these bounds a scale and its inverse are both normal numbers.
constexpr float kMinScale = 0x1p-126f, kMaxScale = 0x1p126f;

template <class T>
struct Vec {
  static constexpr int kQuads = sizeof(T) / 2;
  uint4 quads[kQuads];

  // Reads zeros where there is nothing to read.
  __device__ void load(const void* base, int64_t offset, bool inside = true) {
    auto at = reinterpret_cast<const uint4*>(static_cast<const T*>(base) + offset);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) quads[i] = inside ? __ldg(at + i) : uint4{};
  }

  __device__ void unpack(float (&v)[8]) const {
    auto words = reinterpret_cast<const uint32_t*>(quads);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        v[2 * i] = __uint_as_float(words[2 * i]), v[2 * i + 1] = __uint_as_float(words[2 * i + 1]);
      } else if constexpr (std::is_same_v<T, __half>) {
        const float2 pair = __half22float2(*reinterpret_cast<const __half2*>(words + i));
        v[2 * i] = pair.x, v[2 * i + 1] = pair.y;
      } else {
        v[2 * i] = __uint_as_float(words[i] << 16), v[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000u);
      }
    }
  }

  __device__ static void store(void* base, int64_t offset, const float (&v)[8]) {
    Vec packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair{v[2 * i], v[2 * i + 1]};
      if constexpr (std::is_same_v<T, float>) reinterpret_cast<float2*>(packed.quads)[i] = pair;
      else if constexpr (std::is_same_v<T, __half>) reinterpret_cast<__half2*>(packed.quads)[i] = __float22half2_rn(pair);
      else reinterpret_cast<__nv_bfloat162*>(packed.quads)[i] = __float22bfloat162_rn(pair);
    }
    auto at = reinterpret_cast<uint4*>(static_cast<T*>(base) + offset);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) at[i] = packed.quads[i];
  }
};

// Fused producers round where the unfused model would, so that fusing does not change the numbers.
template <class T>
__device__ inline float round_to(float v) {
  if constexpr (std::is_same_v<T, float>) {
    return v;
  } else if constexpr (std::is_same_v<T, __half>) {
    return __low2float(__floats2half2_rn(v, 0.f));
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(0.f, v);
    return __uint_as_float(*reinterpret_cast<const uint32_t*>(&pair));
  }
}

__device__ inline float fp8_max(Encoding e) { return e == Encoding::E4M3 ? 448.f : 57344.f; }
__device__ inline float fp8_min_normal(Encoding e) { return e == Encoding::E4M3 ? 0x1p-6f : 0x1p-14f; }

template <__nv_fp8_interpretation_t kind>
__device__ inline uint32_t encode4(const float* v) {
  const uint32_t low = __nv_cvt_float2_to_fp8x2({v[0], v[1]}, __NV_SATFINITE, kind);
  const uint32_t high = __nv_cvt_float2_to_fp8x2({v[2], v[3]}, __NV_SATFINITE, kind);
  return low | high << 16;
}

__device__ inline uint2 encode(const float (&v)[8], Encoding e) {
  if (e == Encoding::E4M3) return {encode4<__NV_E4M3>(v), encode4<__NV_E4M3>(v + 4)};
  return {encode4<__NV_E5M2>(v), encode4<__NV_E5M2>(v + 4)};
}

// Saturation would turn an infinity into a plausible number; v * 0 turns it into NaN.
__device__ inline float scaled(float v, float scale) { return fmaf(v, 0.f, __fmul_rn(v, scale)); }

__device__ inline uint2 encode(const float (&v)[8], float scale, Encoding e) {
  float s[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) s[j] = scaled(v[j], scale);
  return encode(s, e);
}

// A running maximum of magnitudes that keeps a NaN. Its bits order like unsigned integers, NaN last.
__device__ inline float max_abs(float amax, float v) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(amax), "f"(fabsf(v)));
  return result;
}

__device__ inline float max_abs(float amax, const float (&v)[8]) {
#pragma unroll
  for (int j = 0; j < 8; ++j) amax = max_abs(amax, v[j]);
  return amax;
}

__device__ inline float clamp_scale(float scale) { return fminf(fmaxf(scale, kMinScale), kMaxScale); }

// The scale that maps amax to target; 1 where amax is zero or not finite.
__device__ inline float scale_for(uint32_t amax_bits, float target, bool pow2) {
  if (amax_bits == 0 || amax_bits >= kInfinityBits) return 1.f;
  const float scale = clamp_scale(__fdiv_rn(target, __uint_as_float(amax_bits)));
  return pow2 ? __uint_as_float(__float_as_uint(scale) & kInfinityBits) : scale;
}

// NaN for data that was not finite, so that every product of it is NaN too.
__device__ inline float inverse_for(uint32_t amax_bits, float scale) {
  return amax_bits >= kInfinityBits ? __uint_as_float(0x7fc00000u) : __frcp_rn(scale);
}

// Combines one value per thread; every thread gets the result. Blocks are whole warps.
template <class V, class Combine>
__device__ inline V block_reduce(V value, Combine combine) {
  constexpr int kWords = sizeof(V) / 4;
  __shared__ V per_warp[32];
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    V other;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      reinterpret_cast<uint32_t*>(&other)[i] = __shfl_xor_sync(kWarp, reinterpret_cast<uint32_t*>(&value)[i], distance);
    value = combine(value, other);
  }
  if (blockDim.x == 32) return value;
  __syncthreads();
  if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = per_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, per_warp[warp]);
  return value;
}

__device__ inline uint32_t block_max(uint32_t bits) {
  return block_reduce(bits, [](uint32_t a, uint32_t b) { return max(a, b); });
}

// Threads for a block that covers `cols` columns with this many vectors per thread.
inline int row_threads(int64_t cols, int vectors, int most) {
  const int64_t threads = round_up(ceil_div(cols, 8 * vectors), 32);
  return threads < 32 ? 32 : threads > most ? most : static_cast<int>(threads);
}

template <class Body>
void with_element(Element element, Body body) {
  switch (element) {
    case Element::BF16: return body(__nv_bfloat16{});
    case Element::FP16: return body(__half{});
    case Element::FP32: return body(float{});
    default: throw std::invalid_argument("fp8autocast: expected bfloat16, float16 or float32 data");
  }
}

}  // namespace fp8
