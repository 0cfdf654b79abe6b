// The twin of fp8autocast/functional/linear.py and of feed_forward.py's backward: a whole pass as one op.
#include <array>
#include <numeric>
#include <utility>

#include "ops.h"

namespace fp8 {
namespace {

// With `weight_stats`, the weight is one matrix that is in FP8 already.
std::tuple<OptionalTensor, Tensor, OptionalTensor, OptionalTensor, Tensor, OptionalTensor, OptionalTensor>
linear_forward(Tensors inputs, int64_t producer, int64_t variant, Tensors weights, OptionalTensor weight_stats,
               Tensors biases, Tensor table, Tensor rows, OptionalTensor amax_out, bool want_x_t, bool want_weight_t,
               std::vector<int64_t> widths, int64_t policy, double target, ScalarType dtype, bool fast_accum) {
  Call call(inputs.at(0));
  const CastResult x =
      run_tensor_cast(call, inputs, static_cast<Producer>(producer), variant, {true, want_x_t}, Encoding::E4M3,
                      delayed(call, table, rows, Role::Input, policy, target, amax_out));
  CastResult w{weights.at(0)};
  if (!weight_stats)
    w = run_tensor_cast(call, weights, Producer::Rows, 0, {true, want_weight_t}, Encoding::E4M3,
                        delayed(call, table, rows, Role::Weight, policy, target, amax_out));
  const Matrix a = matrix_of(call, *x.data, *x.stats);
  Matrix b = matrix_of(call, *w.data, weight_stats ? *weight_stats : *w.stats);
  STD_TORCH_CHECK(b.rows == std::accumulate(widths.begin(), widths.end(), int64_t{0}), "fp8autocast: the weights' ",
                  b.rows, " rows do not fit the outputs' widths");
  std::array<OptionalTensor, 3> y;
  for (size_t i = 0; i < widths.size(); ++i) {
    b.rows = widths[i];
    // y[tokens, out] = x[tokens, in] @ W[out, in].T
    y.at(i) = multiply(call, a, b, inputs[0], dtype, fast_accum, biases.empty() ? OptionalTensor() : biases.at(i));
    b.operand.data = static_cast<const uint8_t*>(b.operand.data) + b.rows * b.cols;
  }
  return {x.data_t, *x.stats, w.data_t, w.stats, y[0].value(), y[1], y[2]};
}

// What the layers of one backward op have in common.
struct Backward {
  Call& call;
  const Tensor& table;
  bool record;
  int64_t encoding, policy;
  double target;
  bool fast_dgrad, fast_wgrad;

  CastResult cast(const Tensors& inputs, Producer producer, int64_t variant, CastOutputs wants, const Tensor& rows) {
    return run_tensor_cast(
        call, inputs, producer, variant, wants, static_cast<Encoding>(encoding),
        delayed(call, table, rows, Role::GradOutput, policy, target, record ? table : OptionalTensor()), true);
  }

  // dx[tokens, in] = dy[tokens, out] @ W.T[in, out].T. It frees dy's rows: memory peaks with the weight's gradient.
  OptionalTensor input_grad(CastResult& dy, const Saved& weight, const Tensor& like, ScalarType dtype) {
    if (!weight) return std::nullopt;
    const Tensor data = *std::exchange(dy.data, std::nullopt), weight_t = weight.transposed(call);
    return multiply(call, matrix_of(call, data, *dy.stats), matrix_of(call, weight_t, weight.tensors[0]), like, dtype,
                    fast_dgrad);
  }

  // dW[out, in] = dy.T[out, tokens] @ x.T[in, tokens].T. With `total`, it is added to that instead of returned.
  OptionalTensor weight_grad(CastResult& dy, const Saved& x, const OptionalTensor& total, ScalarType dtype) {
    if (!x) return std::nullopt;
    const Tensor dy_t = *std::exchange(dy.data_t, std::nullopt), x_t = x.transposed(call);
    const Matrix a = matrix_of(call, dy_t, *dy.stats), b = matrix_of(call, x_t, x.tensors[0]);
    if (!total) return multiply(call, a, b, dy_t, dtype, fast_wgrad);
    add_product(call, a, b, *total, fast_wgrad);
    return std::nullopt;
  }
};

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> linear_backward(
    Tensors dys, Tensors x_tensors, int64_t x_producer, int64_t x_variant, Tensors weight_tensors,
    int64_t weight_producer, int64_t weight_variant, bool want_bias, OptionalTensor total, Tensor rows, Tensor table,
    bool record, int64_t encoding, int64_t policy, double target, bool fast_dgrad, bool fast_wgrad,
    ScalarType input_dtype, ScalarType weight_dtype) {
  Call call(dys.at(0));
  Backward pass{call, table, record, encoding, policy, target, fast_dgrad, fast_wgrad};
  const Saved x{x_tensors, x_producer, x_variant}, weight{weight_tensors, weight_producer, weight_variant};
  CastResult dy = pass.cast(dys, Producer::Columns, 0, {bool(weight), bool(x), want_bias}, rows);
  const OptionalTensor dx = pass.input_grad(dy, weight, dys[0], input_dtype);
  return {dx, pass.weight_grad(dy, x, total, weight_dtype), dy.sums};
}

// The arguments from `x_tensors` on are linear_backward's, for the first layer. `hidden_stats` asks for down's
// gradient.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>
feed_forward_backward(Tensor grad, Tensor pre, OptionalTensor pre_stats, int64_t activation,
                      OptionalTensor hidden_stats, Tensors down_tensors, int64_t down_producer, int64_t down_variant,
                      bool want_down_bias, OptionalTensor down_total, Tensor down_rows, ScalarType down_dtype,
                      bool leaves_dw, Tensors x_tensors, int64_t x_producer, int64_t x_variant, Tensors weight_tensors,
                      int64_t weight_producer, int64_t weight_variant, bool want_bias, OptionalTensor total,
                      Tensor rows, Tensor table, bool record, int64_t encoding, int64_t policy, double target,
                      bool fast_dgrad, bool fast_wgrad, ScalarType input_dtype, ScalarType weight_dtype) {
  Call call(grad);
  Backward pass{call, table, record, encoding, policy, target, fast_dgrad, fast_wgrad};
  const Saved x{x_tensors, x_producer, x_variant}, weight{weight_tensors, weight_producer, weight_variant};
  const bool want_down = hidden_stats.has_value();
  CastResult dy = pass.cast({grad}, Producer::Rows, 0, {true, want_down, want_down_bias}, down_rows);

  Tensors inputs{pre,
                 pass.input_grad(dy, {down_tensors, down_producer, down_variant}, grad, grad.scalar_type()).value()};
  for (const OptionalTensor& stats : {pre_stats, hidden_stats})
    if (stats) inputs.push_back(*stats);
  CastResult d_pre =
      pass.cast(inputs, Producer::ActivationGrad, activation, {bool(weight), bool(x), want_bias, want_down}, rows);
  inputs.clear();  // frees the gradient of `hidden`

  // The input's gradient comes first, so that a weight that it casts again is gone before any weight's gradient exists.
  const OptionalTensor dx = pass.input_grad(d_pre, weight, grad, input_dtype);
  if (want_down) inputs = {*hidden_stats, *std::exchange(d_pre.hidden_t, std::nullopt)};
  const OptionalTensor d_down = pass.weight_grad(dy, {inputs, kReady, 0}, down_total, down_dtype);
  inputs.clear();
  if (leaves_dw) return {dx, d_pre.data_t, d_pre.sums, d_down, dy.sums, d_pre.stats};
  return {dx, pass.weight_grad(d_pre, x, total, weight_dtype), d_pre.sums, d_down, dy.sums, std::nullopt};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("linear_forward", TORCH_BOX(&linear_forward));
  m.impl("linear_backward", TORCH_BOX(&linear_backward));
  m.impl("feed_forward_backward", TORCH_BOX(&feed_forward_backward));
}

}  // namespace fp8
