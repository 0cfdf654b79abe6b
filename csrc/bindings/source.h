// Checks a cast's inputs and describes them to the kernels.
#pragma once

#include "tensors.h"

namespace fp8 {

enum NormVariant : int64_t { kHasWeight = 1, kHasBias = 2, kOnePlusWeight = 4 };
enum ActivationVariant : int64_t { kGated = 8, kUpFirst = 16, kAfterPlain = 32 };

// Kernels read vectors of eight, so other widths go through a zero-padded copy.
template <class T = void>
const T* padded_rows(Call& call, const Tensor& matrix) {
  const int64_t rows = height(matrix), cols = width(matrix), stride = round_up(cols, 8), size = matrix.element_size();
  const T* data = call.read<T>(matrix);
  if (stride == cols || !rows) return data;
  void* padded = call.scratch<uint8_t>(rows * stride * size);
  check(cudaMemsetAsync(padded, 0, rows * stride * size, call.stream));
  check(cudaMemcpy2DAsync(padded, stride * size, data, cols * size, cols * size, rows, cudaMemcpyDeviceToDevice,
                          call.stream));
  return static_cast<const T*>(padded);
}

inline void set_part(Call& call, Source& s, int index, const Tensor& part) {
  STD_TORCH_CHECK(element_of(part.scalar_type()) == s.element, "fp8autocast: a cast takes matrices of one type");
  s.parts[index] = padded_rows(call, part), s.strides[index] = round_up(width(part), 8);
}

inline void describe_stack(Call& call, Source& s, const Tensors& inputs, int64_t variant) {
  s.rounding = variant == 1 ? Element::BF16 : variant == 2 ? Element::FP16 : Element::FP32;
  STD_TORCH_CHECK(inputs.size() <= kMaxParts, "fp8autocast: a cast stacks at most ", kMaxParts, " matrices, got ",
                  inputs.size());
  const bool by_rows = s.producer == Producer::Rows;
  int64_t& length = by_rows ? s.rows : s.cols;
  length = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    set_part(call, s, i, inputs[i]);
    STD_TORCH_CHECK((by_rows ? width : height)(inputs[i]) == (by_rows ? width : height)(inputs[0]) && length % 8 == 0,
                    "fp8autocast: matrix ", i, " does not stack with the first, or does not begin at a multiple of 8");
    s.starts[i] = length, length += (by_rows ? height : width)(inputs[i]);
  }
}

// A modulated norm's weight has a row for each sample.
inline int norm_groups(const OptionalTensor& weight, const Tensor& x) {
  constexpr int64_t kMostGroups = 65535;
  const int64_t groups = weight ? height(*weight) : 1;
  STD_TORCH_CHECK(groups > 0 && groups <= kMostGroups && height(x) % groups == 0, "fp8autocast: ", height(x),
                  " rows do not divide among the ", groups, " rows of a norm's weight");
  return static_cast<int>(groups);
}

inline const void* norm_parameter(Call& call, const Tensor& parameter, const Tensor& x, int groups = 1) {
  STD_TORCH_CHECK(parameter.numel() == groups * width(x) && parameter.scalar_type() == x.scalar_type(),
                  "fp8autocast: a norm's parameters must have the input's type and width ", width(x));
  return call.read(parameter);
}

inline const float2* norm_stats(Call& call, const Tensor& stats, const Tensor& x) {
  STD_TORCH_CHECK(stats.numel() == 2 * height(x) && stats.scalar_type() == ScalarType::Float,
                  "fp8autocast: a norm's statistics are float32 [", height(x), ", 2]");
  return call.read<float2>(stats);
}

inline const Stats* stats_of(Call& call, const Tensor& stats) {
  STD_TORCH_CHECK(stats.numel() == 4 && stats.scalar_type() == ScalarType::Float,
                  "fp8autocast: a cast's stats is float32 [4]");
  return call.read<Stats>(stats);
}

inline void describe_norm(Call& call, Source& s, const Tensors& inputs, int64_t variant) {
  set_part(call, s, 0, inputs[0]);
  s.stats = norm_stats(call, inputs.at(1), inputs[0]);
  size_t next = 2;
  const int groups = variant & kHasWeight ? norm_groups(inputs.at(next), inputs[0]) : 1;
  s.group_rows = groups > 1 ? s.rows / groups : 0;
  STD_TORCH_CHECK(s.group_rows % 8 == 0,
                  "fp8autocast: a cast reads a modulated norm in samples of a multiple of 8 rows");
  if (variant & kHasWeight) s.parts[1] = norm_parameter(call, inputs.at(next++), inputs[0], groups);
  if (variant & kHasBias) s.parts[2] = norm_parameter(call, inputs.at(next++), inputs[0], groups);
  s.weight_offset = variant & kOnePlusWeight ? 1.f : 0.f;
}

inline void describe_activation(Call& call, Source& s, const Tensors& inputs, int64_t variant) {
  s.activation = static_cast<Activation>(variant % kGated), s.gated = variant & kGated;
  s.parts[0] = call.read(inputs[0]), s.strides[0] = s.cols;
  STD_TORCH_CHECK(s.cols % (s.gated ? 32 : 16) == 0,
                  "fp8autocast: a fused activation needs a width that is a multiple of 16");
  if (s.gated) s.cols /= 2;
  (s.gated && variant & kUpFirst ? s.gate_at : s.up_at) = s.cols;
  if (variant & kAfterPlain) {
    const Tensor& plain = inputs.at(1);
    STD_TORCH_CHECK(s.producer == Producer::Activation && !s.gated && height(plain) == s.rows && width(plain) % 16 == 0,
                    "fp8autocast: plain columns come in multiples of 16, before a forward activation without a gate");
    set_part(call, s, 2, plain);
    s.plain_cols = width(plain), s.gate_at -= s.plain_cols, s.cols += s.plain_cols;
  }
  if (s.producer == Producer::Activation) return;
  s.output_at[0] = s.gate_at, s.output_at[1] = s.up_at;
  const Tensor& grad = inputs.at(1);
  if (s.element == Element::E4M3)
    s.quantized_pre = stats_of(call, inputs.at(2)), s.element = element_of(grad.scalar_type());
  set_part(call, s, 1, grad);
  STD_TORCH_CHECK(height(grad) == s.rows && width(grad) == s.cols, "fp8autocast: expected a gradient of ", s.rows,
                  " x ", s.cols);
  if (s.producer != Producer::RoutedGrad) return;
  const size_t next = s.quantized_pre ? 3 : 2;
  s.parts[2] = numbers<float>(call, inputs.at(next), s.rows),
  s.parts[3] = numbers<float>(call, inputs.at(next + 1), s.rows);
  s.row_dots = call.scratch<float>(ceil_div(s.cols, kTile) * s.rows);
}

inline void describe_gather(Call& call, Source& s, const Tensors& inputs) {
  set_part(call, s, 0, inputs[0]);
  s.gathered_rows = s.rows, s.rows = inputs.at(1).numel();
  s.parts[1] = numbers<int32_t>(call, inputs[1], s.rows);
  if (inputs.size() > 2) s.parts[2] = numbers<float>(call, inputs[2], s.rows);
}

inline void describe_stored(Call& call, Source& s, const Tensors& inputs, Granularity granularity) {
  STD_TORCH_CHECK(s.element == Element::E4M3 && s.cols % 8 == 0,
                  "fp8autocast: a stored weight is E4M3, with a width that is a multiple of 8");
  constexpr int kAll = 31, kTileShift = 7;
  const bool in_blocks = granularity == Granularity::Block128x128;
  s.starts[0] = in_blocks ? kTileShift : granularity == Granularity::Row ? 0 : kAll;
  s.starts[1] = in_blocks ? kTileShift : kAll;
  s.strides[0] = s.cols, s.strides[1] = ceil_div(s.cols, int64_t{1} << s.starts[1]);
  s.parts[0] = call.read(inputs[0]);
  s.parts[1] = numbers<float>(call, inputs.at(1), ceil_div(s.rows, int64_t{1} << s.starts[0]) * s.strides[1]);
}

inline Source describe(Call& call, const Tensors& inputs, Producer producer, int64_t variant) {
  const Tensor& first = inputs.at(0);
  Source s{producer, element_of(first.scalar_type()), height(first), width(first)};
  if (producer == Producer::Rows || producer == Producer::Columns) {
    describe_stack(call, s, inputs, variant);
  } else if (producer == Producer::Norm) {
    STD_TORCH_CHECK(s.cols % 8 == 0, "fp8autocast: a fused norm needs a width that is a multiple of 8, got ", s.cols);
    describe_norm(call, s, inputs, variant);
  } else if (producer == Producer::Gather) {
    describe_gather(call, s, inputs);
  } else if (producer == Producer::Stored) {
    describe_stored(call, s, inputs, static_cast<Granularity>(variant));
  } else {
    describe_activation(call, s, inputs, variant);
  }
  STD_TORCH_CHECK(s.rows <= INT32_MAX && s.cols <= INT32_MAX, "fp8autocast: each dimension must be below 2**31");
  return s;
}

}  // namespace fp8
