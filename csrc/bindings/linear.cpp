// The product, and a plain layer's whole forward and backward as one op each, which saves host time.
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

Tensor product_op(Tensor a, Tensor a_scale, int64_t a_granularity, Tensor b, Tensor b_scale, int64_t b_granularity,
                  OptionalTensor bias, ScalarType dtype, bool fast_accum) {
  Call call(a);
  return run_product(call, a, a_scale, static_cast<Granularity>(a_granularity), b, b_scale, static_cast<Granularity>(b_granularity),
                     bias, dtype, fast_accum);
}

Tensor multiply(Call& call, const Tensor& a, const Tensor& a_info, const Tensor& b, const Tensor& b_info, const OptionalTensor& bias,
                ScalarType dtype, bool fast_accum) {
  return run_product(call, a, a_info, Granularity::Tensor, b, b_info, Granularity::Tensor, bias, dtype, fast_accum);
}

CastResult cast_matrix(Call& call, const Tensor& matrix, int64_t wants, Encoding encoding, bool guard, double target,
                       const SlotSet& slots, bool record) {
  const TensorCast cast{guard ? Policy::Guarded : Policy::Unguarded, static_cast<float>(target), slots, record};
  return run_tensor_cast(call, {matrix}, Producer::Rows, 0, wants, encoding, cast);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> linear_forward(
    Tensor x, Tensor weight, OptionalTensor bias, Tensor table, Tensor layers, bool guard, double target, bool record,
    bool keep_input, bool keep_weight, ScalarType dtype, bool fast_accum) {
  Call call(x);
  const CastResult x8 = cast_matrix(call, x, kRow | kCol * keep_input, Encoding::E4M3, guard, target, slot_set(call, table, layers, 0), record);
  const CastResult w8 = cast_matrix(call, weight, kRow | kCol * keep_weight, Encoding::E4M3, guard, target, slot_set(call, table, layers, 1), record);
  const Tensor y = multiply(call, *x8.row, *x8.info, *w8.row, *w8.info, bias, dtype, fast_accum);
  return {y, or_empty(call, x8.col), *x8.info, or_empty(call, w8.col), *w8.info};
}

std::tuple<Tensor, Tensor, Tensor> linear_backward(
    Tensor dy, OptionalTensor x_t, Tensor x_info, OptionalTensor weight_t, Tensor weight_info, Tensor table, Tensor layers, bool guard,
    double target, bool record, int64_t encoding, bool want_bias, ScalarType input_dtype, ScalarType weight_dtype, bool fast_input,
    bool fast_weight) {
  Call call(dy);
  const int64_t wants = kRow * weight_t.has_value() | kCol * x_t.has_value() | kSums * want_bias;
  const CastResult dy8 = cast_matrix(call, dy, wants, static_cast<Encoding>(encoding), guard, target, slot_set(call, table, layers, 0), record);
  OptionalTensor dx, dw;
  if (weight_t) dx = multiply(call, *dy8.row, *dy8.info, *weight_t, weight_info, std::nullopt, input_dtype, fast_input);
  if (x_t) dw = multiply(call, *dy8.col, *dy8.info, *x_t, x_info, std::nullopt, weight_dtype, fast_weight);
  return {or_empty(call, dx), or_empty(call, dw), or_empty(call, dy8.sums)};
}

}  // namespace

Tensor run_product(Call& call, const Tensor& a, const Tensor& a_scale, Granularity a_granularity, const Tensor& b,
                   const Tensor& b_scale, Granularity b_granularity, const OptionalTensor& bias, ScalarType dtype, bool fast_accum) {
  STD_TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(1), "fp8autocast: a product takes matrices [m, k] and [n, k]");
  const int64_t m = a.size(0), n = b.size(0), k = a.size(1);
  STD_TORCH_CHECK(k % 16 == 0 && n % 16 == 0, "fp8autocast: n and k must be multiples of 16, got ", n, " and ", k);
  STD_TORCH_CHECK(!bias || (k && bias->numel() == n && bias->scalar_type() == dtype && dtype != ScalarType::Float),
                  "fp8autocast: a product's bias needs ", n, " values of the output's 16-bit type");
  Tensor out = call.empty({m, n}, element_of(dtype));
  if (!m || !n || !k) return torch::stable::zero_(out);
  const Product p{operand(call, a, a_scale, a_granularity), operand(call, b, b_scale, b_granularity), m, n, k,
                  bias ? call.read(*bias) : nullptr, pointer<void>(out), element_of(dtype), fast_accum};
  product(p, call.device, call.scratch<uint8_t>(product_workspace(p, call.device)), call.stream);
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("product", TORCH_BOX(&product_op));
  m.impl("linear_forward", TORCH_BOX(&linear_forward));
  m.impl("linear_backward", TORCH_BOX(&linear_backward));
}

}  // namespace fp8
