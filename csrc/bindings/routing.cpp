// Bindings of the routing kernels. fp8autocast/kernels/routing.py holds their schemas and says what they return.
#include "ops.h"
#include "source.h"

namespace fp8 {
namespace {

Tensor combine_op(Tensor matrix, Tensor rows, OptionalTensor weights, ScalarType dtype) {
  Call call(matrix);
  const int64_t tokens = height(rows), cols = width(matrix);
  STD_TORCH_CHECK(cols % 8 == 0 && width(rows) <= INT32_MAX, "fp8autocast: rows to combine need a width that is a ",
                  "multiple of 8, got ", cols);
  const Tensor out = call.empty({tokens, cols}, element_of(dtype));
  combine({call.read(matrix), element_of(matrix.scalar_type()), height(matrix), cols, tokens,
           static_cast<int>(width(rows)), numbers<int32_t>(call, rows, rows.numel()),
           weights ? numbers<float>(call, *weights, rows.numel()) : nullptr, pointer<void>(out), element_of(dtype)},
          call.stream);
  return out;
}

std::tuple<Tensor, Tensor> cast_hidden_op(std::vector<Tensor> inputs, int64_t producer, int64_t variant) {
  Call call(inputs.at(0));
  const Source s = describe(call, inputs, static_cast<Producer>(producer), variant);
  CastResult result;
  Target target = allocate(call, s, {true}, Encoding::E4M3, result).main;
  const Tensor scale = call.empty({s.rows}, Element::FP32);
  target.row_scale = pointer<void>(scale);
  row_cast(s, target, false, call.stream, true);
  return {*result.data, scale};
}

std::tuple<Tensor, Tensor, OptionalTensor> routed_grad_op(std::vector<Tensor> inputs, int64_t variant, Tensor weights,
                                                          OptionalTensor hidden_scale) {
  Call call(inputs.at(0));
  const Source s = describe(call, inputs, Producer::ActivationGrad, variant);
  const Tensor weighted = call.empty({s.rows, s.cols}, s.element), d_weights = call.empty({s.rows}, Element::FP32);
  RoutedGrad g{numbers<float>(call, weights, s.rows), pointer<void>(weighted), pointer<float>(d_weights)};
  OptionalTensor hidden;
  if (hidden_scale) {
    g.hidden_scale_inv = numbers<float>(call, *hidden_scale, s.rows);
    g.hidden = pointer<uint8_t>(hidden.emplace(call.empty({s.rows, s.cols}, Element::E4M3)));
  }
  routed_grad(s, g, call.stream);
  return {weighted, d_weights, hidden};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("combine", TORCH_BOX(&combine_op));
  m.impl("cast_hidden", TORCH_BOX(&cast_hidden_op));
  m.impl("routed_grad", TORCH_BOX(&routed_grad_op));
}

}  // namespace fp8
