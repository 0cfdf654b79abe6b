// What the bindings of several files share.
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
Outputs allocate(Call&, const Source&, CastOutputs, Encoding, CastResult&);
void finish_sums(const Call&, const Source&, const Outputs&, const CastResult&);

// An operand of a GEMM. Its tensors must outlive it.
struct Matrix {
  Operand operand;
  int64_t rows, cols;
};

Matrix matrix_of(Call&, const Tensor& data, const Tensor& scale, Granularity);

}  // namespace fp8
