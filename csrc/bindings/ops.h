// The pieces that the whole-layer ops in linear.cpp are made of.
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

// The sums are float32, or with `round_sums` of the source's type.
CastResult run_tensor_cast(Call&, const std::vector<Tensor>& inputs, Producer, int64_t variant, CastOutputs, Encoding,
                           TensorCast, bool round_sums = false);

// An op cannot return None, so an absent piece becomes an empty tensor.
inline Tensor or_empty(const Call& call, const OptionalTensor& tensor) {
  return tensor ? *tensor : call.empty({0}, Element::FP32);
}

}  // namespace fp8
