// Bindings of the GEMMs that cuBLASLt does not have: those of all experts at once, and the adapters' thin ones.
// fp8autocast/kernels/grouped.py and low_rank.py hold their schemas.
#include "ops.h"
#include "source.h"

namespace fp8 {
namespace {

bool in_blocks(const Operand& x) {
  return x.granularity == Granularity::Block1x128 || x.granularity == Granularity::Block128x128;
}

Matrix grouped_operand(Call& call, const Tensor& data, const Tensor& scale, int64_t granularity) {
  const auto kind = static_cast<Granularity>(granularity);
  STD_TORCH_CHECK(kind < Granularity::Mx && (kind != Granularity::Tensor || scale.numel() == 4) &&
                      height(data) <= INT32_MAX / 2 && width(data) <= INT32_MAX / 2 && width(data) % 16 == 0,
                  "fp8autocast: a grouped GEMM takes under 2**30 rows, padded to 16 columns, with a cast's scales");
  return matrix_of(call, data, scale, kind);
}

// Dropout's mask is drawn for x, so the GEMM of x's transpose gets it transposed.
void set_mask(Call& call, ThinGemm& p, const Tensor& mask) {
  call.require_here(mask);
  STD_TORCH_CHECK(mask.scalar_type() == ScalarType::Bool && height(mask) == p.rows && width(mask) == p.cols,
                  "fp8autocast: expected a bool mask of ", p.rows, " x ", p.cols);
  const auto bytes = pointer<uint8_t>(mask);
  if (mask.stride(0) != 1 || mask.stride(-1) != p.rows || (p.rows | reinterpret_cast<intptr_t>(bytes)) % 8) {
    p.mask = padded_rows<uint8_t>(call, mask), p.mask_stride = round_up(p.cols, 8);
    return;
  }
  Target target;
  target.cols = p.rows, p.mask_stride = target.col_stride = round_up(p.cols, 16);
  p.mask = target.col = call.scratch<uint8_t>(p.rows * p.mask_stride);
  transpose_bytes(bytes, p.cols, p.rows, target, call.stream);
}

Tensor thin_gemm_op(Tensor data, Tensor scale, int64_t granularity, int64_t start, int64_t stop, OptionalTensor mask,
                    bool transposed, Tensor thin, double factor, ScalarType dtype) {
  Call call(data);
  const auto kind = static_cast<Granularity>(granularity);
  const Matrix x = matrix_of(call, data, scale, kind);
  const bool by_blocks = kind == Granularity::Block1x128;
  STD_TORCH_CHECK(kind <= Granularity::Block1x128 && start % (by_blocks ? kTile : 8) == 0 && x.cols % 8 == 0 &&
                      0 <= start && start <= stop && stop <= x.cols,
                  "fp8autocast: a thin GEMM cannot take columns ", start, " to ", stop, " of this matrix");
  call.require_here(thin);
  STD_TORCH_CHECK(thin.dim() == 2 && thin.size(0) == (transposed ? x.rows : stop - start),
                  "fp8autocast: a thin matrix of ", height(thin), " rows does not fit its GEMM");
  const Tensor out = call.empty({transposed ? stop - start : x.rows, thin.size(1)}, element_of(dtype));
  ThinGemm p{static_cast<const uint8_t*>(x.operand.data), x.operand.encoding, x.rows, stop - start, start, x.cols};
  p.scale = static_cast<const float*>(x.operand.scale);
  p.row_stride = kind != Granularity::Tensor, p.step_stride = by_blocks ? x.rows : 0;
  p.thin = pointer<void>(thin), p.thin_element = element_of(thin.scalar_type()), p.rank = thin.size(1);
  p.thin_strides[0] = thin.stride(0), p.thin_strides[1] = thin.stride(1);
  p.transposed = transposed, p.factor = factor, p.out = pointer<void>(out), p.element = element_of(dtype);
  if (mask) set_mask(call, p, *mask);
  thin_gemm(p, [&](int64_t count) { return call.scratch<float>(count); }, call.stream);
  return out;
}

Tensor grouped_gemm_op(Tensor a_data, Tensor a_scale, int64_t a_granularity, Tensor b_data, Tensor b_scale,
                       int64_t b_granularity, Tensor experts, Tensor starts, int64_t stacking, ScalarType dtype,
                       bool fast_accum) {
  Call call(a_data);
  const Matrix a = grouped_operand(call, a_data, a_scale, a_granularity);
  const Matrix b = grouped_operand(call, b_data, b_scale, b_granularity);
  const auto how = static_cast<Stacking>(stacking);
  const bool summed = how == Stacking::SummedRows, by_rows = how == Stacking::BByRows;
  const int64_t count = starts.numel() - 1, n = by_rows && count > 0 ? b.rows / count : b.rows;
  STD_TORCH_CHECK(count > 0 && n % 16 == 0 && b.cols == a.cols * (how == Stacking::BByColumns ? count : 1) &&
                      (a.operand.encoding == Encoding::E4M3 || b.operand.encoding == Encoding::E4M3),
                  "fp8autocast: [", a.rows, ", ", a.cols, "] and [", b.rows, ", ", b.cols, "] are no operands for ",
                  count, " experts");
  const bool by_squares = b.operand.granularity == Granularity::Block128x128;
  STD_TORCH_CHECK(summed || (by_rows ? !by_squares || n % kTile == 0 : !in_blocks(b.operand) || a.cols % kTile == 0),
                  "fp8autocast: a block of scales cannot span two experts");
  Tensor out = summed ? call.empty({count, a.rows, n}, element_of(dtype)) : call.empty({a.rows, n}, element_of(dtype));
  if (!out.numel() || !a.cols) return torch::stable::zero_(out);
  const auto number = [](int64_t value) { return static_cast<int>(value); };
  grouped_gemm(
      {a.operand, b.operand, number(a.rows), number(n), number(a.cols), number(b.rows), number(b.cols), number(count),
       numbers<int32_t>(call, experts, ceil_div(summed ? a.cols : a.rows, kTile)),
       numbers<int32_t>(call, starts, count + 1), how, out.data_ptr(), element_of(dtype), fast_accum},
      in_blocks(a.operand) || in_blocks(b.operand), [&](int64_t floats) { return call.scratch<float>(floats); },
      call.stream);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("grouped_gemm", TORCH_BOX(&grouped_gemm_op));
  m.impl("thin_gemm", TORCH_BOX(&thin_gemm_op));
}

}  // namespace fp8
