// The pieces that the whole-pass ops in linear.cpp and experts.cpp are made of.
#pragma once

#include "tensors.h"

namespace fp8 {

// What one pass over a matrix should write.
struct CastOutputs {
  bool data = false, data_t = false, sums = false, hidden_t = false;
};

// The data, its transpose, the Stats, the column sums and the hidden activation's transpose.
// A piece that nobody asked for is absent.
struct CastResult {
  OptionalTensor data, data_t, stats, sums, hidden_t;
};

// Makes the tensors that a pass over the source writes to; and after the pass, adds up its tiles' column sums.
Outputs allocate(Call&, const Source&, CastOutputs, Encoding, CastResult&, Element sums = Element::FP32);
void finish_sums(const Call&, const Source&, const Outputs&, const CastResult&);

// The settings of a cast under delayed scaling.
TensorCast delayed(const Call&, const Tensor& table, const Tensor& rows, Role, int64_t policy, double target,
                   const OptionalTensor& amax_out);

// The sums are float32, or with `round_sums` of the source's type.
CastResult run_tensor_cast(Call&, const Tensors& inputs, Producer, int64_t variant, CastOutputs, Encoding, TensorCast,
                           bool round_sums = false);

// One launch with the scale in `stats`, which writes the matrix or its transpose.
Tensor cast_with(Call&, const Tensors& inputs, Producer, int64_t variant, bool transposed, Encoding,
                 const Tensor& stats);

// The transpose of the first `cols` columns of FP8 matrices that are stacked by rows.
Tensor transposed_bytes(Call&, const Tensors& parts, int64_t cols);

// An operand as forward left it; see fp8autocast/functional/saved.py. Without tensors, no gradient needs it.
struct Saved {
  const Tensors& tensors;  // the stats, and then the FP8 transpose or a producer's inputs
  int64_t producer, variant;

  explicit operator bool() const { return !tensors.empty(); }

  Tensor transposed(Call& call) const {
    if (producer == kReady) return tensors.at(1);
    const Tensors inputs(tensors.begin() + 1, tensors.end());
    if (inputs.at(0).element_size() == 1) return transposed_bytes(call, inputs, width(inputs[0]));
    return cast_with(call, inputs, static_cast<Producer>(producer), variant, true, Encoding::E4M3, tensors[0]);
  }
};

// An operand of a GEMM. Its tensors must outlive it.
struct Matrix {
  Operand operand;
  int64_t rows, cols;
};

Matrix matrix_of(Call&, const Tensor& data, const Tensor& scale, Granularity = Granularity::Tensor);

// a[m, k] @ b[n, k].T + bias, with the leading dimensions of `like`, which has m rows.
Tensor multiply(Call&, const Matrix& a, const Matrix& b, const Tensor& like, ScalarType, bool fast_accum,
                const OptionalTensor& bias = std::nullopt);

// total[m, n] += a[m, k] @ b[n, k].T
void add_product(Call&, const Matrix& a, const Matrix& b, const Tensor& total, bool fast_accum);

// The ops grouped_gemm, gather_bytes, combine and take.
Tensor multiply_groups(Tensor a, Tensor a_scale, int64_t a_granularity, Tensor b, Tensor b_scale, int64_t b_granularity,
                       Tensor experts, Tensor starts, int64_t stacking, ScalarType, bool fast_accum);
Tensor gathered_bytes(Tensor data, Tensor places, bool transposed, OptionalTensor after);
Tensor combined(Tensor matrix, Tensor rows, OptionalTensor weights, ScalarType);
Tensor taken_at(Tensor values, Tensor places, OptionalTensor factors);

// For the ops that return an empty tensor in place of an absent piece.
inline Tensor or_empty(const Call& call, const OptionalTensor& tensor) {
  return tensor ? *tensor : call.empty({0}, Element::FP32);
}

}  // namespace fp8
