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

// The values of one 32-bit word, for the instructions that take them together.
template <class T>
using Packed = std::conditional_t<std::is_same_v<T, float>, float,
                                  std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>>;

// Eight values in their own type. Producers round to it where the unfused model would, so fusing changes no number.
template <class T>
struct Vec {
  static constexpr int kQuads = sizeof(T) / 2, kWords = 4 * kQuads;
  uint4 quads[kQuads];

  __device__ uint32_t word(int i) const { return reinterpret_cast<const uint32_t*>(quads)[i]; }
  __device__ Packed<T>& packed(int i) { return reinterpret_cast<Packed<T>*>(quads)[i]; }

  // Reads zeros where there is nothing to read.
  __device__ void load(const void* base, int64_t offset, bool inside = true) {
    auto at = reinterpret_cast<const uint4*>(static_cast<const T*>(base) + offset);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) quads[i] = inside ? __ldg(at + i) : uint4{};
  }

  __device__ void store(void* base, int64_t offset) const {
    auto at = reinterpret_cast<uint4*>(static_cast<T*>(base) + offset);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) at[i] = quads[i];
  }

  __device__ static Vec pack(const float (&v)[8]) {
    Vec result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>)
        result.packed(i) = v[i];
      else if constexpr (std::is_same_v<T, __half>)
        result.packed(i) = __floats2half2_rn(v[2 * i], v[2 * i + 1]);
      else
        result.packed(i) = __floats2bfloat162_rn(v[2 * i], v[2 * i + 1]);
    }
    return result;
  }

  __device__ void unpack(float (&v)[8]) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t bits = word(i);
      if constexpr (std::is_same_v<T, float>) {
        v[i] = __uint_as_float(bits);
      } else if constexpr (std::is_same_v<T, __half>) {
        const float2 pair = __half22float2(*reinterpret_cast<const __half2*>(&bits));
        v[2 * i] = pair.x, v[2 * i + 1] = pair.y;
      } else {
        v[2 * i] = __uint_as_float(bits << 16), v[2 * i + 1] = __uint_as_float(bits & 0xffff0000u);
      }
    }
  }

  template <class To>
  __device__ Vec<To> as() const {
    if constexpr (std::is_same_v<T, To>) {
      return *this;
    } else {
      float v[8];
      unpack(v);
      return Vec<To>::pack(v);
    }
  }

  __device__ friend Vec operator*(Vec a, Vec b) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>)
        a.packed(i) = __fmul_rn(a.packed(i), b.packed(i));
      else
        a.packed(i) = __hmul2_rn(a.packed(i), b.packed(i));
    }
    return a;
  }

  __device__ friend Vec operator+(Vec a, Vec b) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>)
        a.packed(i) = __fadd_rn(a.packed(i), b.packed(i));
      else
        a.packed(i) = __hadd2_rn(a.packed(i), b.packed(i));
    }
    return a;
  }

  // Saturation would turn an infinity into a plausible number; v * 0 + v turns it into NaN.
  __device__ Vec without_infinities() const {
    Vec v = *this;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>)
        v.packed(i) = fmaf(v.packed(i), 0.f, v.packed(i));
      else
        v.packed(i) = __hfma2(v.packed(i), Packed<T>{}, v.packed(i));
    }
    return v;
  }
};

// A running maximum of magnitudes that keeps a NaN.
template <class T>
struct Amax {
  uint32_t word = 0;  // its signs mean nothing

  __device__ void add(const Vec<T>& v) {
#pragma unroll
    for (int i = 0; i < Vec<T>::kWords; ++i) {
      if constexpr (std::is_same_v<T, float>)
        asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+r"(word) : "r"(v.word(i)));
      else if constexpr (std::is_same_v<T, __half>)
        asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(word) : "r"(v.word(i)));
      else
        asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(v.word(i)));
    }
  }

  __device__ void add_if_finite(const Vec<T>& values) {
    const Vec<T> v = values.without_infinities();
#pragma unroll
    for (int i = 0; i < Vec<T>::kWords; ++i) {
      if constexpr (std::is_same_v<T, float>)
        asm("max.xorsign.abs.f32 %0, %0, %1;" : "+r"(word) : "r"(v.word(i)));
      else if constexpr (std::is_same_v<T, __half>)
        asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(word) : "r"(v.word(i)));
      else
        asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(v.word(i)));
    }
  }

  // As float32 bits, which order like unsigned integers, NaN last.
  __device__ uint32_t bits() const {
    if constexpr (std::is_same_v<T, float>) return word & 0x7fffffffu;
    const uint32_t larger = max(word & 0x7fffu, word >> 16 & 0x7fffu);
    return std::is_same_v<T, __half> ? __float_as_uint(__half2float(__ushort_as_half(larger))) : larger << 16;
  }
};

__device__ inline float fp8_max(Encoding e) { return e == Encoding::E4M3 ? 448.f : 57344.f; }
__device__ inline float fp8_min_normal(Encoding e) { return e == Encoding::E4M3 ? 0x1p-6f : 0x1p-14f; }

template <__nv_fp8_interpretation_t kind>
__device__ inline uint32_t encode4(const float* v) {
  const uint32_t low = __nv_cvt_float2_to_fp8x2({v[0], v[1]}, __NV_SATFINITE, kind);
  const uint32_t high = __nv_cvt_float2_to_fp8x2({v[2], v[3]}, __NV_SATFINITE, kind);
  return low | high << 16;
}

template <class T>
__device__ inline uint2 encode(const Vec<T>& values, float scale, Encoding e) {
  float v[8];
  values.without_infinities().unpack(v);
#pragma unroll
  for (int j = 0; j < 8; ++j) v[j] = __fmul_rn(v[j], scale);
  if (e == Encoding::E4M3) return {encode4<__NV_E4M3>(v), encode4<__NV_E4M3>(v + 4)};
  return {encode4<__NV_E5M2>(v), encode4<__NV_E5M2>(v + 4)};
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
    case Element::BF16:
      return body(__nv_bfloat16{});
    case Element::FP16:
      return body(__half{});
    case Element::FP32:
      return body(float{});
    default:
      throw std::invalid_argument("fp8autocast: expected bfloat16, float16 or float32 data");
  }
}

}  // namespace fp8
