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

Tensor take_op(Tensor values, Tensor places, OptionalTensor factors) {
  Call call(values);
  const Tensor out = call.empty(places.sizes(), Element::FP32);
  take(call.read(values), element_of(values.scalar_type()), values.numel(),
       numbers<int32_t>(call, places, places.numel()),
       factors ? numbers<float>(call, *factors, places.numel()) : nullptr, places.numel(), pointer<float>(out),
       call.stream);
  return out;
}

std::tuple<Tensor, Tensor> cast_hidden_op(Tensors inputs, int64_t producer, int64_t variant) {
  Call call(inputs.at(0));
  const Source s = describe(call, inputs, static_cast<Producer>(producer), variant);
  CastResult result;
  Target target = allocate(call, s, {true}, Encoding::E4M3, result).main;
  const Tensor scale = call.empty({s.rows}, Element::FP32);
  target.row_scale = pointer<void>(scale);
  row_cast(s, target, false, call.stream, true);
  return {*result.data, scale};
}

Tensor gather_bytes_op(Tensor data, Tensor places, bool transposed, OptionalTensor) {
  Call call(data);
  const Source s = describe(call, {data, places}, Producer::Gather, 0);
  CastResult result;
  gather_bytes(s, allocate(call, s, {!transposed, transposed}, encoding_of(data), result).main, call.stream);
  return transposed ? *result.data_t : *result.data;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> route_op(Tensor chosen, int64_t experts) {
  Call call(chosen);
  const int64_t slots = chosen.numel(), tiles = slots / kTile + std::min(experts, slots) + 1;
  STD_TORCH_CHECK(chosen.dim() == 2 && chosen.scalar_type() == ScalarType::Long && experts > 0 &&
                      tiles * kTile < (1 << 30) && experts < (1 << 20),
                  "fp8autocast: routing takes an int64 matrix of under 2**30 choices, and under 2**20 experts");
  const auto integers = [&](IntHeaderOnlyArrayRef shape) { return call.empty(shape, aoti_torch_dtype_int32()); };
  const Tensor rows = integers(chosen.sizes()), of_rows = integers({tiles * kTile}), tokens = integers({tiles * kTile});
  const Tensor owners = integers({tiles}), starts = integers({experts + 1});
  route(
      {call.read<int64_t>(chosen), static_cast<int>(slots), static_cast<int>(width(chosen)), static_cast<int>(experts),
       static_cast<int>(tiles), call.scratch<int32_t>(experts * kRouteWarps), pointer<int32_t>(rows),
       pointer<int32_t>(of_rows), pointer<int32_t>(tokens), pointer<int32_t>(owners), pointer<int32_t>(starts)},
      call.stream);
  return {rows, of_rows, tokens, owners, starts};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("combine", TORCH_BOX(&combine_op));
  m.impl("take", TORCH_BOX(&take_op));
  m.impl("cast_hidden", TORCH_BOX(&cast_hidden_op));
  m.impl("gather_bytes", TORCH_BOX(&gather_bytes_op));
  m.impl("route", TORCH_BOX(&route_op));
}

}  // namespace fp8
