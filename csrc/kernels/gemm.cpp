// FP8 GEMMs through cuBLASLt, with one cached plan per shape.
// cuBLASLt is column-major, so it computes out.T = b @ a.T: its A is our b.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "api.h"
#include "contest.h"

namespace fp8 {
namespace {

constexpr size_t kMostWorkspace = 32 << 20;
constexpr size_t kMostPlans = 4096;  // token counts can change with every batch
constexpr int kMostKernels = 8;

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

// Where neither operand stays in the cache, the order of tiles matters, and cuBLASLt's first guess can be a fifth
// slower than a later one. Only Hopper's fast accumulation is known to give the same bits whatever the tile.
bool is_worth_a_contest(const Gemm& p) {
  return p.fast_accum && p.a.granularity == Granularity::Tensor &&
         device_attribute(cudaDevAttrComputeCapabilityMajor) == 9 &&
         std::min(p.m, p.n) * p.k > device_attribute(cudaDevAttrL2CacheSize) / 2;
}

int32_t setting(const cublasLtMatmulAlgo_t& kernel, cublasLtMatmulAlgoConfigAttributes_t which) {
  int32_t value;
  size_t written;
  check_blas(cublasLtMatmulAlgoConfigGetAttribute(&kernel, which, &value, sizeof(value), &written));
  return value;
}

bool splits_the_sum(const cublasLtMatmulAlgo_t& kernel) {
  const int32_t parts = setting(kernel, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  return parts != 0 && parts != 1;
}

bool give_the_same_bits(const cublasLtMatmulAlgo_t& one, const cublasLtMatmulAlgo_t& other) {
  const bool same_family = setting(one, CUBLASLT_ALGO_CONFIG_ID) == setting(other, CUBLASLT_ALGO_CONFIG_ID);
  return same_family && !splits_the_sum(one) && !splits_the_sum(other);
}

struct Plan {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t a, b, out;
  std::shared_ptr<Contest> kernels;
  size_t workspace = 0;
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
    // cuBLASLt assumes 256 bytes otherwise, but a slice of a weight or of a flat gradient buffer has only 16.
    const uint32_t alignment = 16;
    for (auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                         CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
      check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, operand, &alignment, sizeof(alignment)));
    int found = 0;
    cublasLtMatmulHeuristicResult_t guesses[kMostKernels];
    const auto status = cublasLtMatmulAlgoGetHeuristic(handle, &operation, &b, &a, &out, &out, &preference,
                                                       is_worth_a_contest(p) ? kMostKernels : 1, guesses, &found);
    if (status != CUBLAS_STATUS_SUCCESS || !found)
      throw std::runtime_error("fp8autocast: cuBLASLt has no FP8 GEMM for m=" + std::to_string(p.m) + ", n=" +
                               std::to_string(p.n) + ", k=" + std::to_string(p.k) + " with this scaling on this GPU (" +
                               cublasLtGetStatusString(status) + "); use another recipe, or skip the layer");

    std::vector<cublasLtMatmulAlgo_t> alike;
    for (int i = 0; i < found; ++i) {
      if (i > 0 && !give_the_same_bits(guesses[0].algo, guesses[i].algo)) continue;
      alike.push_back(guesses[i].algo);
      workspace = std::max(workspace, guesses[i].workspaceSize);
    }
    kernels = std::make_shared<Contest>(std::move(alike));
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
  void* workspace = scratch(plan.workspace);
  plan.point_at(p);
  const float alpha = 1, beta = p.accumulate;
  plan.kernels->run(stream, [&](const cublasLtMatmulAlgo_t& kernel) {
    check_blas(cublasLtMatmul(plan.handle, &plan.operation, &alpha, p.b.data, &plan.b, p.a.data, &plan.a, &beta, p.out,
                              &plan.out, p.out, &plan.out, &kernel, workspace, plan.workspace, stream));
  });
}

}  // namespace fp8
