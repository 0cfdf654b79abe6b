// The GEMM, and the twin of fp8autocast/functional/linear.py: a layer's whole forward and backward as one op each.
#include <array>
#include <numeric>

#include "ops.h"

namespace fp8 {
namespace {

int64_t scale_count(Granularity granularity, int64_t rows, int64_t k) {
  switch (granularity) {
    case Granularity::Tensor:
      return 1;
    case Granularity::Row:
      return rows;
    case Granularity::Block1x128:
      return ceil_div(k, kTile) * rows;
    case Granularity::Block128x128:
      return ceil_div(rows, kTile) * round_up(ceil_div(k, kTile), 4);
    default:
      return ceil_div(rows, kTile) * ceil_div(k, kTile) * 512;
  }
}

Operand operand(Call& call, const Tensor& data, const Tensor& scale, Granularity granularity) {
  const int64_t needed = scale_count(granularity, data.size(0), data.size(1));
  STD_TORCH_CHECK(scale.numel() >= needed &&
                      scale.scalar_type() == (granularity == Granularity::Mx ? ScalarType::Byte : ScalarType::Float),
                  "fp8autocast: expected ", needed, " scales of the granularity's type, got ", scale.numel());
  return {call.read(data), call.read(scale), encoding_of(data), granularity};
}

// a[m, k] @ b[n, k].T + bias, with the leading dimensions of `like`, which has m rows.
Tensor run_gemm(Call& call, const Operand& a, const Operand& b, const Tensor& like, int64_t n, int64_t k,
                const OptionalTensor& bias, ScalarType dtype, bool fast_accum) {
  STD_TORCH_CHECK(k % 16 == 0 && n % 16 == 0, "fp8autocast: n and k must be multiples of 16, got ", n, " and ", k);
  STD_TORCH_CHECK(!bias || (k && bias->numel() == n && bias->scalar_type() == dtype && dtype != ScalarType::Float),
                  "fp8autocast: a product's bias needs ", n, " values of the output's 16-bit type");
  const int64_t m = height(like);
  Tensor out = call.empty(with_width(like, n), element_of(dtype));
  if (!m || !n || !k) return torch::stable::zero_(out);
  const Gemm p{a, b, m, n, k, bias ? call.read(*bias) : nullptr, pointer<void>(out), element_of(dtype), fast_accum};
  gemm(p, call.device, [&](size_t bytes) { return call.workspace<uint8_t>(bytes); }, call.stream);
  return out;
}

Tensor gemm_of(Call& call, const Tensor& like, const Tensor& a, const Tensor& a_scale, Granularity a_granularity,
               const Tensor& b, const Tensor& b_scale, Granularity b_granularity, const OptionalTensor& bias,
               ScalarType dtype, bool fast_accum) {
  STD_TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(1),
                  "fp8autocast: a product takes matrices [m, k] and [n, k]");
  return run_gemm(call, operand(call, a, a_scale, a_granularity), operand(call, b, b_scale, b_granularity), like,
                  b.size(0), a.size(1), bias, dtype, fast_accum);
}

Tensor gemm_op(Tensor a, Tensor a_scale, int64_t a_granularity, Tensor b, Tensor b_scale, int64_t b_granularity,
               OptionalTensor bias, ScalarType dtype, bool fast_accum) {
  Call call(a);
  return gemm_of(call, a, a, a_scale, static_cast<Granularity>(a_granularity), b, b_scale,
                 static_cast<Granularity>(b_granularity), bias, dtype, fast_accum);
}

TensorCast delayed(const Call& call, const Tensor& table, const Tensor& rows, Role role, int64_t policy, double target,
                   bool record) {
  const auto chosen = static_cast<Policy>(policy);
  STD_TORCH_CHECK(chosen == Policy::Guarded || chosen == Policy::Unguarded,
                  "fp8autocast: a whole pass takes delayed scaling only");
  return {chosen, static_cast<float>(target), slot_set(call, table, rows, static_cast<int>(role)), record};
}

// With `weight_stats`, the weight is one matrix that is in FP8 already.
template <bool kRecord>
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> linear_forward(
    std::vector<Tensor> inputs, int64_t producer, int64_t variant, std::vector<Tensor> weights,
    OptionalTensor weight_stats, std::vector<Tensor> biases, std::vector<int64_t> widths, Tensor table, Tensor rows,
    int64_t policy, double target, bool want_x_t, bool want_weight_t, ScalarType dtype, bool fast_accum) {
  Call call(inputs.at(0));
  const CastResult x =
      run_tensor_cast(call, inputs, static_cast<Producer>(producer), variant, {true, want_x_t}, Encoding::E4M3,
                      delayed(call, table, rows, Role::Input, policy, target, kRecord));
  CastResult w{weights.at(0)};
  if (!weight_stats)
    w = run_tensor_cast(call, weights, Producer::Rows, 0, {true, want_weight_t}, Encoding::E4M3,
                        delayed(call, table, rows, Role::Weight, policy, target, kRecord));
  const int64_t k = x.data->size(1);
  STD_TORCH_CHECK(w.data->size(1) == k && w.data->size(0) == std::accumulate(widths.begin(), widths.end(), int64_t{0}),
                  "fp8autocast: the weights do not fit an input of width ", k, " and the outputs' widths");
  std::array<OptionalTensor, 3> y;
  const Operand a = operand(call, *x.data, *x.stats, Granularity::Tensor);
  Operand b = operand(call, *w.data, weight_stats ? *weight_stats : *w.stats, Granularity::Tensor);
  for (size_t i = 0; i < widths.size(); ++i) {
    // y[tokens, out] = x[tokens, in] @ W[out, in].T
    y.at(i) = run_gemm(call, a, b, inputs[0], widths[i], k, biases.empty() ? OptionalTensor() : biases.at(i), dtype,
                       fast_accum);
    b.data = static_cast<const uint8_t*>(b.data) + widths[i] * k;
  }
  return {or_empty(call, x.data_t), *x.stats,     or_empty(call, w.data_t),
          or_empty(call, w.stats),  y[0].value(), or_empty(call, y[1]),
          or_empty(call, y[2])};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> linear_backward(
    std::vector<Tensor> dys, bool want_bias, bool want_dy_t, OptionalTensor x_t, OptionalTensor x_stats,
    OptionalTensor weight_t, OptionalTensor weight_stats, Tensor table, Tensor rows, bool record, int64_t encoding,
    int64_t policy, double target, ScalarType input_dtype, ScalarType weight_dtype, bool fast_dgrad, bool fast_wgrad) {
  Call call(dys.at(0));
  CastResult dy = run_tensor_cast(call, dys, Producer::Columns, 0, {weight_t.has_value(), x_t || want_dy_t, want_bias},
                                  static_cast<Encoding>(encoding),
                                  delayed(call, table, rows, Role::GradOutput, policy, target, record), true);
  const auto times = [&](const OptionalTensor& like, const OptionalTensor& a, const OptionalTensor& b,
                         const OptionalTensor& b_stats, ScalarType dtype, bool fast_accum) {
    if (!b) return or_empty(call, b);
    return gemm_of(call, *like, *a, *dy.stats, Granularity::Tensor, *b, b_stats.value(), Granularity::Tensor,
                   std::nullopt, dtype, fast_accum);
  };
  // dx[tokens, in] = dy[tokens, out] @ W.T[in, out].T
  const Tensor dx = times(dys[0], dy.data, weight_t, weight_stats, input_dtype, fast_dgrad);
  dy.data.reset();  // memory peaks with the weight's gradient
  // dW[out, in] = dy.T[out, tokens] @ x.T[in, tokens].T
  const Tensor dw = times(dy.data_t, dy.data_t, x_t, x_stats, weight_dtype, fast_wgrad);
  return {dx, dw, or_empty(call, dy.sums), or_empty(call, want_dy_t ? dy.data_t : std::nullopt), *dy.stats};
}

constexpr auto forward_only = linear_forward<false>, forward_and_record = linear_forward<true>;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("gemm", TORCH_BOX(&gemm_op));
  m.impl("linear_forward", TORCH_BOX(+forward_only));
  m.impl("linear_forward_and_record", TORCH_BOX(+forward_and_record));
  m.impl("linear_backward", TORCH_BOX(&linear_backward));
}

}  // namespace fp8
