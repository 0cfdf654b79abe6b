// Bindings of the loss's kernels. fp8autocast/kernels/softmax.py holds their schemas and says what they return.
#include "ops.h"

namespace fp8 {
namespace {

Logits describe_logits(Call& call, const Tensor& logits, const Tensor& labels, int64_t classes, double inner,
                       double outer) {
  const int64_t rows = height(logits), cols = width(logits);
  STD_TORCH_CHECK(cols % 16 == 0 && classes > 0 && classes <= cols && rows <= INT32_MAX && cols <= INT32_MAX,
                  "fp8autocast: the logits of ", classes, " classes must be padded to a multiple of 16; got ", cols);
  return {call.read(logits),
          element_of(logits.scalar_type()),
          rows,
          cols,
          classes,
          numbers<int64_t>(call, labels, rows),
          static_cast<float>(inner),
          static_cast<float>(outer)};
}

std::tuple<Tensor, Tensor> log_probs_op(Tensor logits, Tensor labels, int64_t classes, double inner, double outer) {
  Call call(logits);
  const Logits z = describe_logits(call, logits, labels, classes, inner, outer);
  const Tensor result = call.empty({z.rows}, Element::FP32), normalizers = call.empty({z.rows}, Element::FP32);
  log_probs(z, pointer<float>(result), pointer<float>(normalizers), call.stream);
  return {result, normalizers};
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, Tensor> softmax_grad_op(Tensor logits, Tensor labels,
                                                                                   int64_t classes, double inner,
                                                                                   double outer, Tensor normalizers,
                                                                                   Tensor weights, bool data,
                                                                                   bool data_t, bool sums) {
  Call call(logits);
  const Logits z = describe_logits(call, logits, labels, classes, inner, outer);
  const Source shape{Producer::Rows, z.element, z.rows, z.cols};
  CastResult result;
  const Outputs out = allocate(call, shape, {data, data_t, sums}, Encoding::E5M2, result);
  const Tensor residuals = call.empty({z.rows}, Element::FP32);
  softmax_grad(z, numbers<float>(call, normalizers, z.rows), numbers<float>(call, weights, z.rows), out,
               pointer<float>(residuals), call.stream);
  finish_sums(call, shape, out, result);
  return {result.data, result.data_t, result.sums, residuals};
}

Tensor rescale_op(Tensor x, Tensor factor, ScalarType dtype) {
  Call call(x);
  STD_TORCH_CHECK(factor.numel() == 1 && factor.scalar_type() == ScalarType::Float,
                  "fp8autocast: a factor is one float32 number");
  const Tensor y = call.empty(x.sizes(), element_of(dtype));
  rescale(call.read(x), element_of(x.scalar_type()), call.read<float>(factor), x.numel(), pointer<void>(y),
          element_of(dtype), call.stream);
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("log_probs", TORCH_BOX(&log_probs_op));
  m.impl("softmax_grad", TORCH_BOX(&softmax_grad_op));
  m.impl("rescale", TORCH_BOX(&rescale_op));
}

}  // namespace fp8
