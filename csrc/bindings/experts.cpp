// The twin of the backward pass of `_Experts` in fp8autocast/functional/experts.py, for when all gradients are wanted.
#include <utility>

#include "ops.h"

namespace fp8 {
namespace {

// `x` is a cast's stats and its data. Each weight is a Saved.
std::tuple<Tensor, Tensor, Tensor, Tensor> experts_backward(
    Tensor dy, Tensor pre, OptionalTensor pre_stats, int64_t activation, Tensor hidden_scale, Tensor weights, Tensors x,
    Tensors up, int64_t up_producer, Tensors down, int64_t down_producer, Tensors routing, Tensor table, Tensor up_rows,
    Tensor down_rows, bool record, int64_t encoding, int64_t policy, double target, bool fast_dgrad, bool fast_wgrad,
    ScalarType input_dtype, ScalarType weight_dtype) {
  Call call(dy);
  const Tensor &rows = routing.at(0), &slots = routing.at(1), &tokens = routing.at(2);
  const auto cast = [&](const Tensors& inputs, Producer producer, int64_t variant, CastOutputs wants,
                        const Tensor& layers, Role role) {
    return run_tensor_cast(call, inputs, producer, variant, wants, static_cast<Encoding>(encoding),
                           delayed(call, table, layers, role, policy, target, record ? table : OptionalTensor()));
  };
  const auto product = [&](Tensor a, const Tensor& a_stats, Tensor b, const Tensor& b_stats, Stacking stacking) {
    const bool of_weight = stacking == Stacking::SummedRows;
    return multiply_groups(a, a_stats, 0, b, b_stats, 0, routing.at(3), routing.at(4), static_cast<int64_t>(stacking),
                           of_weight ? weight_dtype : dy.scalar_type(), of_weight ? fast_wgrad : fast_dgrad);
  };
  // For an operand that is freed as soon as it has been read.
  const auto taken = [](OptionalTensor& tensor) { return *std::exchange(tensor, std::nullopt); };

  CastResult dy8 = cast({dy}, Producer::Rows, 0, {true}, down_rows, Role::GradOutput);
  Tensors inputs{pre, product(gathered_bytes(taken(dy8.data), tokens, false, {}), *dy8.stats,
                              Saved{down, down_producer, 0}.transposed(call), down.at(0), Stacking::BByColumns)};
  if (pre_stats) inputs.push_back(*pre_stats);
  Tensor ones = call.empty({4}, Element::FP32);
  torch::stable::fill_(ones, 1);
  inputs.insert(inputs.end(), {taken_at(weights, slots, {}), hidden_scale, ones});
  CastResult d_pre =
      cast(inputs, Producer::RoutedGrad, activation, {true, true, true, true}, up_rows, Role::GradOutput);
  inputs.clear();  // frees the gradient of `hidden`

  CastResult weighted = cast({dy, tokens, taken_at(weights, slots, hidden_scale)}, Producer::Gather, 0, {false, true},
                             down_rows, Role::WeightedGrad);
  const Tensor d_down =
      product(taken(weighted.data_t), *weighted.stats, taken(d_pre.hidden_t), ones, Stacking::SummedRows);
  OptionalTensor d_rows = product(taken(d_pre.data), *d_pre.stats, Saved{up, up_producer, 0}.transposed(call), up.at(0),
                                  Stacking::BByColumns);
  const Tensor dx = combined(taken(d_rows), rows, {}, input_dtype);
  const Tensor d_up =
      product(taken(d_pre.data_t), *d_pre.stats, gathered_bytes(x.at(1), tokens, true, {}), x[0], Stacking::SummedRows);
  return {dx, taken_at(*d_pre.sums, rows, {}), d_up, d_down};
}

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) { m.impl("experts_backward", TORCH_BOX(&experts_backward)); }

}  // namespace
}  // namespace fp8
