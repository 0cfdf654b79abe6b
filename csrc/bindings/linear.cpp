// The product, and a layer's whole forward and backward as one op each, which saves host time.
#include <array>

#include "ops.h"

namespace fp8 {
namespace {

int64_t scale_count(Granularity granularity, int64_t rows, int64_t k) {
  switch (granularity) {
    case Granularity::Tensor: return 1;
    case Granularity::Row: return rows;
    case Granularity::Block1x128: return ceil_div(k, kTile) * rows;
    case Granularity::Block128x128: return ceil_div(rows, kTile) * round_up(ceil_div(k, kTile), 4);
    default: return ceil_div(rows, kTile) * ceil_div(k, kTile) * 512;
  }
}

Operand operand(Call& call, const Tensor& data, const Tensor& scale, Granularity granularity) {
  const int64_t needed = scale_count(granularity, data.size(0), data.size(1));
  STD_TORCH_CHECK(scale.numel() >= needed && scale.scalar_type() == (granularity == Granularity::Mx ? ScalarType::Byte : ScalarType::Float),
                  "fp8autocast: expected ", needed, " scales of the granularity's type, got ", scale.numel());
  return {call.read(data), call.read(scale), encoding_of(data), granularity};
}

// a[m, k] @ b[n, k].T + bias
Tensor run_product(Call& call, const Operand& a, const Operand& b, int64_t m, int64_t n, int64_t k, const OptionalTensor& bias,
                   ScalarType dtype, bool fast_accum) {
  STD_TORCH_CHECK(k % 16 == 0 && n % 16 == 0, "fp8autocast: n and k must be multiples of 16, got ", n, " and ", k);
  STD_TORCH_CHECK(!bias || (k && bias->numel() == n && bias->scalar_type() == dtype && dtype != ScalarType::Float),
                  "fp8autocast: a product's bias needs ", n, " values of the output's 16-bit type");
  Tensor out = call.empty({m, n}, element_of(dtype));
  if (!m || !n || !k) return torch::stable::zero_(out);
  const Product p{a, b, m, n, k, bias ? call.read(*bias) : nullptr, pointer<void>(out), element_of(dtype), fast_accum};
  product(p, call.device, call.workspace<uint8_t>(product_workspace(p, call.device)), call.stream);
  return out;
}

Tensor product_of(Call& call, const Tensor& a, const Tensor& a_scale, Granularity a_granularity, const Tensor& b, const Tensor& b_scale,
                  Granularity b_granularity, const OptionalTensor& bias, ScalarType dtype, bool fast_accum) {
  STD_TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(1), "fp8autocast: a product takes matrices [m, k] and [n, k]");
  return run_product(call, operand(call, a, a_scale, a_granularity), operand(call, b, b_scale, b_granularity), a.size(0), b.size(0),
                     a.size(1), bias, dtype, fast_accum);
}

Tensor product_op(Tensor a, Tensor a_scale, int64_t a_granularity, Tensor b, Tensor b_scale, int64_t b_granularity,
                  OptionalTensor bias, ScalarType dtype, bool fast_accum) {
  Call call(a);
  return product_of(call, a, a_scale, static_cast<Granularity>(a_granularity), b, b_scale, static_cast<Granularity>(b_granularity),
                    bias, dtype, fast_accum);
}

TensorCast delayed(const Call& call, const Tensor& table, const Tensor& layers, int64_t role, bool guard, double target, bool record) {
  return {guard ? Policy::Guarded : Policy::Unguarded, static_cast<float>(target), slot_set(call, table, layers, role), record};
}

template <bool kRecord>
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> linear_forward(
    std::vector<Tensor> inputs, int64_t producer, int64_t variant, std::vector<Tensor> weights, std::vector<Tensor> biases, bool separate,
    Tensor table, Tensor layers, bool guard, double target, bool keep_input, bool keep_weight, ScalarType dtype, bool fast_accum) {
  Call call(inputs.at(0));
  const CastResult x = run_tensor_cast(call, inputs, static_cast<Producer>(producer), variant, kRow | kCol * keep_input, Encoding::E4M3,
                                       delayed(call, table, layers, 0, guard, target, kRecord));
  const CastResult w = run_tensor_cast(call, weights, Producer::Rows, 0, kRow | kCol * keep_weight, Encoding::E4M3,
                                       delayed(call, table, layers, 1, guard, target, kRecord));
  const int64_t m = x.row->size(0), k = x.row->size(1);
  STD_TORCH_CHECK(w.row->size(1) == k, "fp8autocast: the weights do not fit an input of width ", k);
  std::array<OptionalTensor, 3> y;
  const Operand a = operand(call, *x.row, *x.info, Granularity::Tensor);
  Operand b = operand(call, *w.row, *w.info, Granularity::Tensor);
  for (size_t i = 0; i < (separate ? weights.size() : 1); ++i) {
    const int64_t n = (separate ? weights[i] : *w.row).size(0);
    y.at(i) = run_product(call, a, b, m, n, k, biases.empty() ? OptionalTensor() : biases.at(i), dtype, fast_accum);
    b.data = static_cast<const uint8_t*>(b.data) + n * k;
  }
  return {or_empty(call, x.col), *x.info, or_empty(call, w.col), *w.info, *y[0], or_empty(call, y[1]), or_empty(call, y[2])};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> linear_backward(
    std::vector<Tensor> inputs, int64_t producer, int64_t variant, int64_t wants, OptionalTensor x_t, Tensor x_info, OptionalTensor weight_t,
    Tensor weight_info, Tensor table, Tensor layers, bool guard, double target, bool record, int64_t encoding, ScalarType input_dtype,
    ScalarType weight_dtype, bool fast_input, bool fast_weight) {
  Call call(inputs.at(0));
  CastResult dy = run_tensor_cast(call, inputs, static_cast<Producer>(producer), variant,
                                  wants | kRow * weight_t.has_value() | kCol * x_t.has_value(), static_cast<Encoding>(encoding),
                                  delayed(call, table, layers, 0, guard, target, record), true);
  const auto times = [&](const OptionalTensor& a, const OptionalTensor& b, const Tensor& b_info, ScalarType dtype, bool fast_accum) {
    if (!b) return or_empty(call, b);
    return product_of(call, *a, *dy.info, Granularity::Tensor, *b, b_info, Granularity::Tensor, std::nullopt, dtype, fast_accum);
  };
  const Tensor dx = times(dy.row, weight_t, weight_info, input_dtype, fast_input);
  dy.row.reset();  // memory peaks with the weight gradient
  return {dx, times(dy.col, x_t, x_info, weight_dtype, fast_weight), or_empty(call, dy.sums),
          or_empty(call, wants & kCol ? dy.col : dy.hidden), *dy.info};
}

constexpr auto forward_only = linear_forward<false>, forward_and_record = linear_forward<true>;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("product", TORCH_BOX(&product_op));
  m.impl("linear_forward", TORCH_BOX(+forward_only));
  m.impl("linear_forward_and_record", TORCH_BOX(+forward_and_record));
  m.impl("linear_backward", TORCH_BOX(&linear_backward));
}

}  // namespace fp8
