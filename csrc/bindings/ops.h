// The pieces that the whole-layer ops in linear.cpp are made of.
#pragma once

#include "tensors.h"

namespace fp8 {

enum Wants : int64_t { kRow = 1, kCol = 2, kSums = 4, kHidden = 8 };

// The data, its transpose, the Info, the column sums and the hidden activation's transpose.
// A piece that nobody asked for is absent.
struct CastResult {
  OptionalTensor row, col, info, sums, hidden;
};

// The sums are float32, or with `round_sums` of the source's type.
CastResult run_tensor_cast(Call&, const std::vector<Tensor>& inputs, Producer, int64_t variant, int64_t wants, Encoding, TensorCast,
                           bool round_sums = false);

// An op cannot return None, so an absent piece becomes an empty tensor.
inline Tensor or_empty(const Call& call, const OptionalTensor& tensor) {
  return tensor ? *tensor : call.empty({0}, Element::FP32);
}

}  // namespace fp8
