// The binding of the sparse GEMM. fp8autocast/kernels/sparse.py holds its schema.
#include "tensors.h"

namespace fp8 {
namespace {

void add_sparse_gemm_op(Tensor total, Tensor rows, Tensor cols, Tensor values, Tensor dense) {
  Call call(total);
  void* sum = call.write<void>(total);
  const int64_t entries = values.numel();
  STD_TORCH_CHECK(width(total) == width(dense) && width(total) % 8 == 0 && reinterpret_cast<uintptr_t>(sum) % 16 == 0,
                  "fp8autocast: a sparse GEMM needs aligned matrices of one width, which is a multiple of 8; got ",
                  width(total), " and ", width(dense));
  add_sparse_gemm({sum, call.read(dense), element_of(total.scalar_type()), element_of(dense.scalar_type()),
                   height(total), height(dense), width(total), entries, numbers<int64_t>(call, rows, entries),
                   numbers<int64_t>(call, cols, entries), numbers<float>(call, values, entries)},
                  call.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) { m.impl("add_sparse_gemm", TORCH_BOX(&add_sparse_gemm_op)); }

}  // namespace fp8
