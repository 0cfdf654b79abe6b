// Bindings of the norm kernels.
#include "ops.h"
#include "source.h"

namespace fp8 {
namespace {

Norm describe_rows(Call& call, const Tensor& x, ScalarType addend_dtype, const OptionalTensor& weight,
                   const OptionalTensor& bias, bool centered, bool one_plus) {
  STD_TORCH_CHECK(width(x) % 8 == 0 && width(x) <= kMaxNormWidth && height(x) <= INT32_MAX,
                  "fp8autocast: the norm kernels take a matrix whose width is a multiple of 8 up to ", kMaxNormWidth);
  const int groups = norm_groups(weight, x);
  return {element_of(x.scalar_type()),
          element_of(addend_dtype),
          height(x),
          width(x),
          groups,
          call.read(x),
          weight ? norm_parameter(call, *weight, x, groups) : nullptr,
          bias ? norm_parameter(call, *bias, x, groups) : nullptr,
          one_plus ? 1.f : 0.f,
          centered};
}

const void* like_input(Call& call, const OptionalTensor& other, const Tensor& x, Element element) {
  STD_TORCH_CHECK(!other || (other->numel() == x.numel() && element_of(other->scalar_type()) == element),
                  "fp8autocast: a norm's addend and gradients must have its input's shape and type");
  return other ? call.read(*other) : nullptr;
}

std::tuple<Tensor, Tensor, OptionalTensor> norm_op(Tensor x, OptionalTensor addend, OptionalTensor weight,
                                                   OptionalTensor bias, double eps, bool centered, bool one_plus) {
  Call call(x);
  Norm norm = describe_rows(call, x, addend.value_or(x).scalar_type(), weight, bias, centered, one_plus);
  const Tensor stats = call.empty(with_width(x, 2), Element::FP32), y = call.empty(x.sizes(), norm.element);
  OptionalTensor sum;
  if (addend) sum = call.empty(x.sizes(), norm.element);
  norm.stats = pointer<float2>(stats);
  norm_forward(norm, static_cast<float>(eps), like_input(call, addend, x, norm.addend_element),
               sum ? pointer<void>(*sum) : nullptr, pointer<void>(y), call.stream);
  return {y, stats, sum};
}

std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor> norm_backward_op(
    Tensor dy, OptionalTensor residual_grad, Tensor x, Tensor stats, OptionalTensor weight, bool centered,
    bool one_plus, bool want_weight, bool want_bias, ScalarType addend_dtype) {
  Call call(x);
  Norm norm = describe_rows(call, x, addend_dtype, weight, std::nullopt, centered, one_plus);
  norm.stats = const_cast<float2*>(norm_stats(call, stats, x));
  const int blocks = norm_backward_blocks(norm);
  const int64_t parameters = norm.groups * norm.cols;
  float* weight_partials = call.scratch<float>(want_weight * blocks * parameters);
  float* bias_partials = call.scratch<float>(want_bias * blocks * parameters);
  const Tensor dx = call.empty(x.sizes(), norm.element);
  OptionalTensor d_addend;
  if (norm.addend_element != norm.element) d_addend = call.empty(x.sizes(), norm.addend_element);
  norm_backward(norm, like_input(call, dy, x, norm.element), like_input(call, residual_grad, x, norm.element),
                pointer<void>(dx), d_addend ? pointer<void>(*d_addend) : nullptr, weight_partials, bias_partials,
                call.stream);
  const auto total = [&](bool wanted, const float* partials) -> OptionalTensor {
    if (!wanted) return std::nullopt;
    const Tensor sums = call.empty(weight ? weight->sizes().vec() : Shape{norm.cols}, norm.element);
    sum_rows(partials, blocks, parameters, pointer<void>(sums), norm.element, call.stream);
    return sums;
  };
  return {dx, total(want_weight, weight_partials), total(want_bias, bias_partials), d_addend};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("norm", TORCH_BOX(&norm_op));
  m.impl("norm_backward", TORCH_BOX(&norm_backward_op));
}

}  // namespace fp8
