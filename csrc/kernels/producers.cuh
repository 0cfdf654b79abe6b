// Producers compute the values that a cast quantises, eight columns at a time.
// One is made for a column and a row, and serves until the next multiple of eight rows.
// load() only issues reads, so that a kernel can have many in flight before it calls compute().
#pragma once

#include "common.cuh"

namespace fp8 {

template <class T, __nv_fp8_interpretation_t kKind = __NV_E4M3>
__device__ inline Vec<T> dequantized(uint2 bytes, float scale_inv) {
  float v[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2((i < 2 ? bytes.x : bytes.y) >> i % 2 * 16, kKind));
    v[2 * i] = pair.x * scale_inv, v[2 * i + 1] = pair.y * scale_inv;
  }
  return Vec<T>::pack(v);
}

// kOutputs matrices come from one read. kDepth rows are read ahead. kBlocks blocks share a multiprocessor.
template <class T>
struct Stacked {
  using Value = T;
  static constexpr int kOutputs = 1, kDepth = sizeof(T) == 2 ? 8 : 4, kBlocks = 3;
  using Raw = Vec<T>;
  const T* base;
  int64_t stride;

  __device__ Stacked(const Source& s, int64_t row, int64_t col) {
    const bool by_rows = s.producer == Producer::Rows;
    int part = 0;
#pragma unroll
    for (int i = 1; i < kMaxParts; ++i)
      if (s.parts[i] && (by_rows ? row : col) >= s.starts[i]) part = i;
    stride = s.strides[part];
    base = static_cast<const T*>(s.parts[part]) + col - s.starts[part] * (by_rows ? stride : 1);
  }

  __device__ Raw load(const Source&, int64_t row, int64_t, bool inside) const {
    Raw raw;
    raw.load(base, row * stride, inside);
    return raw;
  }

  __device__ void compute(const Source& s, const Raw& raw, bool, Vec<T> (&v)[1]) const {
    v[0] = raw;
    if constexpr (sizeof(T) == 4) {
      if (s.rounding == Element::FP32) return;
      float x[8];
      raw.unpack(x);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        x[j] = s.rounding == Element::BF16 ? __bfloat162float(__float2bfloat16_rn(x[j]))
                                           : __half2float(__float2half_rn(x[j]));
      v[0] = Vec<T>::pack(x);
    }
  }
};

// Rows of a matrix in another order, each times a weight. The GEMM stays in float32, where it cannot underflow.
template <class T>
struct Gathered {
  using Value = float;
  static constexpr int kOutputs = 1, kDepth = sizeof(T) == 2 ? 8 : 4, kBlocks = 3;
  struct Raw {
    Vec<T> x;
    float weight;
  };

  __device__ Gathered(const Source&, int64_t, int64_t) {}

  __device__ Raw load(const Source& s, int64_t row, int64_t col, bool inside) const {
    const int64_t place = inside ? __ldg(static_cast<const int32_t*>(s.parts[1]) + row) : -1;
    const bool found = place >= 0 && place < s.gathered_rows;
    Raw raw;
    raw.x.load(s.parts[0], place * s.strides[0] + col, found);
    raw.weight = found && s.parts[2] ? __ldg(static_cast<const float*>(s.parts[2]) + row) : 1.f;
    return raw;
  }

  __device__ void compute(const Source&, const Raw& raw, bool, Vec<float> (&v)[1]) const {
    float x[8];
    raw.x.unpack(x);
#pragma unroll
    for (int j = 0; j < 8; ++j) x[j] = __fmul_rn(x[j], raw.weight);
    v[0] = Vec<float>::pack(x);
  }
};

// A frozen weight's values. They go through bfloat16, which has float32's range.
struct Stored {
  using Value = __nv_bfloat16;
  static constexpr int kOutputs = 1, kDepth = 8, kBlocks = 3;
  struct Raw {
    uint2 bytes;
    float scale;
  };

  __device__ Stored(const Source&, int64_t, int64_t) {}

  __device__ Raw load(const Source& s, int64_t row, int64_t col, bool inside) const {
    if (!inside) return {};
    const auto scale =
        static_cast<const float*>(s.parts[1]) + (row >> s.starts[0]) * s.strides[1] + (col >> s.starts[1]);
    return {__ldg(static_cast<const uint2*>(s.parts[0]) + (row * s.strides[0] + col) / 8), __ldg(scale)};
  }

  __device__ void compute(const Source&, const Raw& raw, bool, Vec<Value> (&v)[1]) const {
    v[0] = dequantized<Value>(raw.bytes, raw.scale);
  }
};

// A norm's weight and bias for eight columns.
template <class T>
struct Affine {
  float weight[8], bias[8];

  __device__ Affine(const void* weights, const void* biases, float offset, int64_t col, bool inside) {
    Vec<T> raw;
    raw.load(weights, col, inside && weights);
    raw.unpack(weight);
    raw.load(biases, col, inside && biases);
    raw.unpack(bias);
#pragma unroll
    for (int j = 0; j < 8; ++j) weight[j] = weights ? weight[j] + offset : 1.f;
  }

  __device__ Vec<T> normalize(const Vec<T>& x, float2 stats) const {
    float v[8];
    x.unpack(v);
#pragma unroll
    for (int j = 0; j < 8; ++j) v[j] = fmaf(__fmul_rn(v[j] - stats.x, stats.y), weight[j], bias[j]);
    return Vec<T>::pack(v);
  }
};

template <class T>
struct Normalized {
  using Value = T;
  static constexpr int kOutputs = 1, kDepth = 4, kBlocks = 3;
  struct Raw {
    Vec<T> x;
    float2 stats;
  };
  Affine<T> affine;

  __device__ Normalized(const Source& s, int64_t row, int64_t col)
      : affine(s.parts[1], s.parts[2], s.weight_offset,
               s.group_rows ? static_cast<uint32_t>(row) / s.group_rows * s.cols + col : col,
               row < s.rows && col < s.cols) {}

  __device__ Raw load(const Source& s, int64_t row, int64_t col, bool inside) const {
    Raw raw;
    raw.x.load(s.parts[0], row * s.strides[0] + col, inside);
    raw.stats = inside ? __ldg(s.stats + row) : float2{};
    return raw;
  }

  __device__ void compute(const Source&, const Raw& raw, bool inside, Vec<T> (&v)[1]) const {
    v[0] = inside ? affine.normalize(raw.x, raw.stats) : raw.x;
  }
};

constexpr float kLog2E = 1.44269504f;

// __expf and __fdividef spend most of their instructions on subnormals, which make no difference here.
__device__ inline float exp2_fast(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float reciprocal_fast(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float sigmoid(float x) { return reciprocal_fast(1.f + exp2_fast(x * -kLog2E)); }

// The activation of eight values, and its slope there. The compiler drops a slope that nobody reads.
__device__ inline void activate(Activation kind, const float (&x)[8], float (&y)[8], float (&slope)[8]) {
  if (kind == Activation::Silu) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float s = sigmoid(x[j]);
      y[j] = x[j] * s, slope[j] = fmaf(y[j], 1.f - s, s);
    }
  } else if (kind == Activation::Gelu) {
    // erff would make the cast wait for arithmetic. This is formula 26.2.17 of Abramowitz and Stegun, which is within
    // 3e-7 of the distribution function in float32.
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float density = 0.39894228f * exp2_fast(x[j] * x[j] * (-0.5f * kLog2E));
      const float t = reciprocal_fast(fmaf(0.2316419f, fabsf(x[j]), 1.f));
      const float series =
          fmaf(fmaf(fmaf(fmaf(1.330274429f, t, -1.821255978f), t, 1.781477937f), t, -0.356563782f), t, 0.319381530f);
      const float tail = density * t * series, cdf = x[j] > 0.f ? 1.f - tail : tail;
      y[j] = x[j] * cdf, slope[j] = fmaf(x[j], density, cdf);
    }
  } else if (kind == Activation::Relu) {
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j] = x[j] < 0.f ? 0.f : x[j], slope[j] = x[j] > 0.f;  // fmaxf would drop a NaN
  } else if (kind == Activation::SquaredRelu) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float positive = x[j] < 0.f ? 0.f : x[j];
      y[j] = positive * positive, slope[j] = 2.f * positive;
    }
  } else {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float square = x[j] * x[j], s = sigmoid(x[j] * fmaf(kCubic, square, kLinear));
      y[j] = x[j] * s, slope[j] = fmaf(y[j] * (1.f - s), fmaf(3.f * kCubic, square, kLinear), s);
    }
  }
}

// activation(gate) * up, where the pre-activation holds gate and up side by side; or activation(gate) alone.
// That has a kernel of its own, whose registers go to reading further ahead.
template <class T, bool kMayGate = true>
struct Activated {
  using Value = T;
  static constexpr int kOutputs = 1, kDepth = kMayGate ? 4 : 8, kBlocks = sizeof(T) == 2 ? 3 : 2;
  struct Raw {
    Vec<T> gate, up;
  };
  bool is_plain;

  __device__ Activated(const Source& s, int64_t, int64_t col) : is_plain(col < s.plain_cols) {}

  __device__ Raw load(const Source& s, int64_t row, int64_t col, bool inside) const {
    Raw raw;
    const int64_t start = is_plain ? row * s.plain_cols : row * s.strides[0] + s.gate_at;
    raw.gate.load(is_plain ? s.parts[2] : s.parts[0], start + col, inside);
    raw.up.load(s.parts[0], row * s.strides[0] + s.up_at + col, kMayGate && inside && s.gated);
    return raw;
  }

  __device__ void compute(const Source& s, const Raw& raw, bool, Vec<T> (&v)[1]) const {
    float gate[8], y[8], slope[8];
    raw.gate.unpack(gate);
    activate(s.activation, gate, y, slope);
    v[0] = Vec<T>::pack(y);
    if (kMayGate && s.gated) v[0] = v[0] * raw.up;
    if (is_plain) v[0] = raw.gate;
  }
};

// The gradients of gate and up, and the activation's output again, from a pre-activation kept in T or E4M3.
template <class T, bool kMayGate = true>
struct ActivatedGrad {
  using Value = T;
  static constexpr int kOutputs = 3, kDepth = 4, kBlocks = sizeof(T) == 4 ? 1 : kMayGate ? 2 : 3;
  struct Raw {
    Vec<T> gate, up, grad;
  };
  float pre_scale_inv;

  __device__ ActivatedGrad(const Source& s, int64_t, int64_t)
      : pre_scale_inv(s.quantized_pre ? s.quantized_pre->scale_inv : 1.f) {}

  __device__ static void load_pre(const Source& s, Vec<T>& into, int64_t offset, bool inside) {
    if (!s.quantized_pre) return into.load(s.parts[0], offset, inside);
    const auto at = reinterpret_cast<const uint2*>(static_cast<const uint8_t*>(s.parts[0]) + offset);
    const uint2 bytes = inside ? __ldg(at) : uint2{};
    into = {{{bytes.x, bytes.y, 0, 0}}};
  }

  __device__ Vec<T> pre_of(const Vec<T>& raw) const {
    return dequantized<T>({raw.quads[0].x, raw.quads[0].y}, pre_scale_inv);
  }

  __device__ Raw load(const Source& s, int64_t row, int64_t col, bool inside) const {
    Raw raw;
    load_pre(s, raw.gate, row * s.strides[0] + s.gate_at + col, inside);
    load_pre(s, raw.up, row * s.strides[0] + s.up_at + col, kMayGate && inside && s.gated);
    raw.grad.load(s.parts[1], row * s.strides[1] + col, inside);
    return raw;
  }

  __device__ void compute(const Source& s, Raw raw, bool, Vec<T> (&v)[3]) const {
    if (s.quantized_pre) raw.gate = pre_of(raw.gate), raw.up = pre_of(raw.up);
    float gate[8], y[8], slope[8], d_gate[8];
    raw.gate.unpack(gate);
    activate(s.activation, gate, y, slope);
    v[2] = Vec<T>::pack(y), v[1] = raw.grad * v[2];
    if (kMayGate && s.gated) v[2] = v[2] * raw.up, raw.grad = raw.grad * raw.up;
    raw.grad.unpack(d_gate);
#pragma unroll
    for (int j = 0; j < 8; ++j) d_gate[j] *= slope[j];
    v[0] = Vec<T>::pack(d_gate);
  }
};

// ActivatedGrad for a gradient that has yet to get its row's weight. The activation's output comes scaled by rows,
// and its product with the gradient, which is the weight's gradient, is summed over the tile's width.
template <class T>
struct RoutedGrad : ActivatedGrad<T> {
  using Plain = ActivatedGrad<T>;
  struct Raw {
    typename Plain::Raw plain;
    int row;
  };
  float* dots;

  __device__ RoutedGrad(const Source& s, int64_t row, int64_t col)
      : Plain(s, row, col), dots(s.row_dots + col / kTile * s.rows) {}

  __device__ Raw load(const Source& s, int64_t row, int64_t col, bool inside) const {
    return {Plain::load(s, row, col, inside), static_cast<int>(row)};
  }

  __device__ void compute(const Source& s, Raw raw, bool inside, Vec<T> (&v)[3]) const {
    const float weight = inside ? __ldg(static_cast<const float*>(s.parts[2]) + raw.row) : 0.f;
    const float inverse = inside ? __ldg(static_cast<const float*>(s.parts[3]) + raw.row) : 0.f;
    const Vec<T> unweighted = raw.plain.grad;
    float grad[8], hidden[8], dot = 0;
    unweighted.unpack(grad);
#pragma unroll
    for (int j = 0; j < 8; ++j) grad[j] *= weight;
    raw.plain.grad = Vec<T>::pack(grad);
    Plain::compute(s, raw.plain, inside, v);

    const float scale = inverse ? __frcp_rn(inverse) : 1.f;
    unweighted.unpack(grad), v[2].unpack(hidden);
#pragma unroll
    for (int j = 0; j < 8; ++j) dot += hidden[j] * grad[j], hidden[j] *= scale;
    v[2] = Vec<T>::pack(hidden);
#pragma unroll
    for (int distance = 8; distance; distance /= 2) dot += __shfl_xor_sync(kWarp, dot, distance);
    if (inside && threadIdx.x % 16 == 0) dots[raw.row] = dot;
  }
};

template <class P>
constexpr bool kGathers = false;
template <class T>
constexpr bool kGathers<Gathered<T>> = true;

template <class P>
constexpr bool kMayHaveGate = true;
template <class T>
constexpr bool kMayHaveGate<ActivatedGrad<T, false>> = false;

template <class P>
struct Tag {
  using type = P;
};

// RoutedGrad serves only casts with one scale.
template <bool kOneScale = false, class Body>
void with_producer(const Source& source, Body body) {
  if (source.producer == Producer::Stored) return body(Tag<Stored>{});
  with_element(source.element, [&](auto zero) {
    using T = decltype(zero);
    constexpr bool kWide = sizeof(T) == 4;  // float32 is rare, so one kernel serves with or without a gate
    switch (source.producer) {
      case Producer::Norm:
        return body(Tag<Normalized<T>>{});
      case Producer::Activation:
        return source.gated ? body(Tag<Activated<T>>{}) : body(Tag<Activated<T, kWide>>{});
      case Producer::ActivationGrad:
        return source.gated ? body(Tag<ActivatedGrad<T>>{}) : body(Tag<ActivatedGrad<T, kWide>>{});
      case Producer::RoutedGrad:
        if constexpr (kOneScale) return body(Tag<RoutedGrad<T>>{});
        throw std::invalid_argument("fp8autocast: a routed gradient is cast with one scale");
      case Producer::Gather:
        return body(Tag<Gathered<T>>{});
      default:
        return body(Tag<Stacked<T>>{});
    }
  });
}

}  // namespace fp8
