// FP8 GEMMs through cuBLASLt. It is column-major, so it computes out.T = b @ a.T: its A is our b.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "api.h"

namespace fp8 {
namespace {

constexpr size_t kMostWorkspace = 32 << 20;
constexpr size_t kMostKernels = 1 << 14;
constexpr int64_t kRange = 128;

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("fp8autocast: cuBLASLt error: ") + cublasLtGetStatusString(status));
}

cudaDataType_t blas_type(Encoding encoding) { return encoding == Encoding::E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2; }
cudaDataType_t blas_type(Element element) {
  return element == Element::BF16 ? CUDA_R_16BF : element == Element::FP16 ? CUDA_R_16F : CUDA_R_32F;
}

int32_t scale_mode(Granularity granularity) {
  switch (granularity) {
    case Granularity::Row:
      return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    case Granularity::Block1x128:
      return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    case Granularity::Block128x128:
      return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    case Granularity::Mx:
      return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
    default:
      return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  }
}

// A GEMM as cuBLASLt takes it.
struct Descriptors {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t a, b, out;

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof(value)));
  }

  Descriptors(const Gemm& p, int64_t stride) {
    check_blas(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(p.fast_accum));
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.b.scale);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p.a.scale);
    if (p.a.granularity != Granularity::Tensor) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(p.b.granularity));
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(p.a.granularity));
    }
    if (p.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, blas_type(p.element));
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    }
    check_blas(cublasLtMatrixLayoutInit(&a, blas_type(p.a.encoding), p.k, p.m, stride));
    check_blas(cublasLtMatrixLayoutInit(&b, blas_type(p.b.encoding), p.k, p.n, stride));
    check_blas(cublasLtMatrixLayoutInit(&out, blas_type(p.element), p.n, p.m, p.n));
  }
};

struct Kernel {
  cublasLtHandle_t handle;
  cublasLtMatmulHeuristicResult_t choice;
};

Kernel ask_heuristic(const Gemm& p, cublasLtHandle_t handle) {
  cublasLtMatmulPreferenceOpaque_t preference;
  check_blas(cublasLtMatmulPreferenceInit(&preference));
  check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                  &kMostWorkspace, sizeof(kMostWorkspace)));
  // cuBLASLt assumes 256 bytes otherwise, but a slice of a weight or of a flat gradient buffer has only 16.
  const uint32_t alignment = 16;
  for (auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                       CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
    check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, operand, &alignment, sizeof(alignment)));
  Descriptors d(p, p.k);
  Kernel kernel{handle};
  int found = 0;
  const auto status = cublasLtMatmulAlgoGetHeuristic(handle, &d.operation, &d.b, &d.a, &d.out, &d.out, &preference, 1,
                                                     &kernel.choice, &found);
  if (status != CUBLAS_STATUS_SUCCESS || !found)
    throw std::runtime_error("fp8autocast: cuBLASLt has no FP8 GEMM for m=" + std::to_string(p.m) + ", n=" +
                             std::to_string(p.n) + ", k=" + std::to_string(p.k) + " with this scaling on this GPU (" +
                             cublasLtGetStatusString(status) + "); use another recipe, or skip the layer");
  return kernel;
}

Kernel kernel_for(const Gemm& p, int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  static std::map<std::array<int64_t, 11>, Kernel> kernels;
  const auto number = [](auto value) { return static_cast<int64_t>(value); };
  const std::array<int64_t, 11> key{p.m,
                                    p.n,
                                    p.k,
                                    device,
                                    number(p.a.encoding),
                                    number(p.b.encoding),
                                    number(p.a.granularity),
                                    number(p.b.granularity),
                                    number(p.element),
                                    p.bias != nullptr,
                                    p.fast_accum};
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto known = kernels.find(key); known != kernels.end()) return known->second;
  if (kernels.size() >= kMostKernels) kernels.erase(kernels.begin());
  if (!handles[device]) check_blas(cublasLtCreate(&handles[device]));
  return kernels.emplace(key, ask_heuristic(p, handles[device])).first->second;
}

// The token count, which is m or k, changes with every batch, and the heuristic is slow. So one kernel serves a range.
// It is chosen for the range's end, so that results do not depend on which count came first.
Gemm at_end_of_range(Gemm p) {
  for (int64_t* size : {&p.m, &p.k})
    if (*size > kRange) *size = round_up(*size, kRange);
  return p;
}

// The operands' rows are `stride` apart.
void multiply(const Gemm& p, int64_t stride, int device, const std::function<void*(size_t)>& scratch,
              cudaStream_t stream) {
  Descriptors d(p, stride);
  const float alpha = 1, beta = p.accumulate;
  const auto launch = [&](const Kernel& kernel) {
    const size_t bytes = kernel.choice.workspaceSize;
    return cublasLtMatmul(kernel.handle, &d.operation, &alpha, p.b.data, &d.b, p.a.data, &d.a, &beta, p.out, &d.out,
                          p.out, &d.out, &kernel.choice.algo, scratch(bytes), bytes, stream);
  };
  const cublasStatus_t status = launch(kernel_for(at_end_of_range(p), device));
  check_blas(status == CUBLAS_STATUS_NOT_SUPPORTED ? launch(kernel_for(p, device)) : status);
}

}  // namespace

void gemm(const Gemm& p, int device, const std::function<void*(size_t)>& scratch, cudaStream_t stream) {
  // See `sums_in_parts` in fp8autocast/kernels/gemm.py.
  const bool in_parts = p.fast_accum && p.bias && p.a.granularity == Granularity::Row && p.k > kTermsAtOnce;
  const int64_t terms = in_parts ? round_up(ceil_div(p.k, ceil_div(p.k, kTermsAtOnce)), kTile) : p.k;
  Gemm part = p;
  for (int64_t start = 0; start < p.k; start += terms) {
    part.a.data = static_cast<const uint8_t*>(p.a.data) + start;
    part.b.data = static_cast<const uint8_t*>(p.b.data) + start;
    part.k = std::min(terms, p.k - start);
    multiply(part, p.k, device, scratch, stream);
    part.bias = nullptr, part.accumulate = true;
  }
}

}  // namespace fp8
