// Bindings of the GEMM.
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

void launch(Call& call, const Matrix& a, const Matrix& b, const Tensor& out, const void* bias, bool fast_accum,
            bool accumulate) {
  STD_TORCH_CHECK(a.cols == b.cols && a.cols % 16 == 0 && b.rows % 16 == 0,
                  "fp8autocast: a GEMM takes [m, k] and [n, k], where n and k are multiples of 16; got [", a.rows, ", ",
                  a.cols, "] and [", b.rows, ", ", b.cols, "]");
  if (!a.rows || !b.rows || !a.cols) return;
  const Element element = element_of(out.scalar_type());
  const Gemm p{a.operand, b.operand, a.rows, b.rows, a.cols, bias, out.data_ptr(), element, fast_accum, accumulate};
  gemm(p, call.device, [&](size_t bytes) { return call.workspace<uint8_t>(bytes); }, call.stream);
}

Tensor gemm_op(Tensor a_data, Tensor a_scale, int64_t a_granularity, Tensor b_data, Tensor b_scale,
               int64_t b_granularity, OptionalTensor bias, ScalarType dtype, bool fast_accum) {
  Call call(a_data);
  const Matrix a = matrix_of(call, a_data, a_scale, static_cast<Granularity>(a_granularity));
  const Matrix b = matrix_of(call, b_data, b_scale, static_cast<Granularity>(b_granularity));
  STD_TORCH_CHECK(
      !bias || (a.cols && bias->numel() == b.rows && bias->scalar_type() == dtype && dtype != ScalarType::Float),
      "fp8autocast: a GEMM's bias needs ", b.rows, " values of the output's 16-bit type");
  Tensor out = call.empty({a.rows, b.rows}, element_of(dtype));
  launch(call, a, b, out, bias ? call.read(*bias) : nullptr, fast_accum, false);
  return a.cols ? out : torch::stable::zero_(out);
}

Tensor gemm_few_tokens_op(Tensor a_data, Tensor a_scale, int64_t, Tensor b_data, Tensor b_scale, int64_t,
                          OptionalTensor bias, ScalarType dtype, bool fast_accum) {
  Call call(a_data);
  const Matrix a = matrix_of(call, a_data, a_scale, Granularity::Row);
  const Matrix b = matrix_of(call, b_data, b_scale, Granularity::Row);
  STD_TORCH_CHECK(a.cols && b.rows && a.rows <= kTile, "fp8autocast: expected at most ", kTile, " tokens and a weight");
  STD_TORCH_CHECK(!bias || (bias->numel() == b.rows && bias->scalar_type() == dtype),
                  "fp8autocast: a GEMM's bias needs ", b.rows, " values of the output's type");
  const Tensor product = call.empty({a.rows, b.rows}, Element::FP32),
               out = call.empty({a.rows, b.rows}, element_of(dtype));
  const auto unscaled = [](Matrix x) {
    x.operand.scale = nullptr, x.operand.granularity = Granularity::Tensor;
    return x;
  };
  launch(call, unscaled(a), unscaled(b), product, nullptr, fast_accum, false);
  const Gemm p{a.operand,          b.operand,        a.rows, b.rows, a.cols, bias ? call.read(*bias) : nullptr,
               pointer<void>(out), element_of(dtype)};
  if (a.rows) scale_product(p, pointer<float>(product), call.stream);
  return out;
}

void add_gemm_op(Tensor total, Tensor a_data, Tensor a_scale, int64_t a_granularity, Tensor b_data, Tensor b_scale,
                 int64_t b_granularity, bool fast_accum) {
  Call call(a_data);
  const Matrix a = matrix_of(call, a_data, a_scale, static_cast<Granularity>(a_granularity));
  const Matrix b = matrix_of(call, b_data, b_scale, static_cast<Granularity>(b_granularity));
  STD_TORCH_CHECK(height(total) == a.rows && width(total) == b.rows &&
                      reinterpret_cast<uintptr_t>(call.write<void>(total)) % 16 == 0,
                  "fp8autocast: a GEMM is added to a 16-byte aligned matrix of ", a.rows, " x ", b.rows);
  launch(call, a, b, total, nullptr, fast_accum, true);
}

}  // namespace

Matrix matrix_of(Call& call, const Tensor& data, const Tensor& scale, Granularity granularity) {
  const int64_t rows = height(data), cols = width(data), needed = scale_count(granularity, rows, cols);
  STD_TORCH_CHECK(scale.numel() >= needed &&
                      scale.scalar_type() == (granularity == Granularity::Mx ? ScalarType::Byte : ScalarType::Float),
                  "fp8autocast: expected ", needed, " scales of the granularity's type, got ", scale.numel());
  return {{call.read(data), call.read(scale), encoding_of(data), granularity}, rows, cols};
}

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("gemm", TORCH_BOX(&gemm_op));
  m.impl("gemm_few_tokens", TORCH_BOX(&gemm_few_tokens_op));
  m.impl("add_gemm", TORCH_BOX(&add_gemm_op));
}

}  // namespace fp8
