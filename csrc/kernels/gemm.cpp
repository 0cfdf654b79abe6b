// FP8 products through cuBLASLt, with one cached plan per shape.
// cuBLASLt is column-major, so it computes out.T = b @ a.T: its A is our b.
#include <cublasLt.h>

#include <array>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "api.h"

namespace fp8 {
namespace {

constexpr size_t kMostWorkspace = 32 << 20;
constexpr size_t kMostPlans = 4096;  // token counts can change with every batch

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

struct Plan {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t a, b, out;
  cublasLtMatmulHeuristicResult_t choice;
  cublasLtHandle_t handle;

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof(value)));
  }

  void point_at(const Gemm& p) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.b.scale);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p.a.scale);
    if (p.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
  }

  Plan(const Gemm& p, cublasLtHandle_t handle) : handle(handle) {
    check_blas(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(p.fast_accum));
    if (p.a.granularity != Granularity::Tensor) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(p.b.granularity));
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(p.a.granularity));
    }
    if (p.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, blas_type(p.element));
    }
    point_at(p);
    check_blas(cublasLtMatrixLayoutInit(&a, blas_type(p.a.encoding), p.k, p.m, p.k));
    check_blas(cublasLtMatrixLayoutInit(&b, blas_type(p.b.encoding), p.k, p.n, p.k));
    check_blas(cublasLtMatrixLayoutInit(&out, blas_type(p.element), p.n, p.m, p.n));

    cublasLtMatmulPreferenceOpaque_t preference;
    check_blas(cublasLtMatmulPreferenceInit(&preference));
    check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                    &kMostWorkspace, sizeof(kMostWorkspace)));
    const uint32_t alignment = 16;
    for (auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES})
      check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, operand, &alignment, sizeof(alignment)));
    int found = 0;
    const auto status =
        cublasLtMatmulAlgoGetHeuristic(handle, &operation, &b, &a, &out, &out, &preference, 1, &choice, &found);
    if (status != CUBLAS_STATUS_SUCCESS || !found)
      throw std::runtime_error("fp8autocast: cuBLASLt has no FP8 product for m=" + std::to_string(p.m) + ", n=" +
                               std::to_string(p.n) + ", k=" + std::to_string(p.k) + " with this scaling on this GPU (" +
                               cublasLtGetStatusString(status) + "); use another recipe, or skip the layer");
  }
};

// A copy, since each call points the plan at its own scales and backward runs on another thread.
Plan plan_for(const Gemm& p, int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  static std::map<std::array<int64_t, 11>, Plan> plans;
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
  if (const auto known = plans.find(key); known != plans.end()) return known->second;
  if (plans.size() >= kMostPlans) plans.clear();
  if (!handles[device]) check_blas(cublasLtCreate(&handles[device]));
  return plans.try_emplace(key, p, handles[device]).first->second;
}

}  // namespace

void gemm(const Gemm& p, int device, const std::function<void*(size_t)>& scratch, cudaStream_t stream) {
  Plan plan = plan_for(p, device);
  void* workspace = scratch(plan.choice.workspaceSize);
  plan.point_at(p);
  const float alpha = 1, beta = p.accumulate;
  check_blas(cublasLtMatmul(plan.handle, &plan.operation, &alpha, p.b.data, &plan.b, p.a.data, &plan.a, &beta, p.out,
                            &plan.out, p.out, &plan.out, &plan.choice.algo, workspace, plan.choice.workspaceSize,
                            stream));
}

}  // namespace fp8
