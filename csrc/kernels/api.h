// What the bindings may ask of the kernels. Nothing here knows torch.
// The constants mirror fp8autocast/kernels/enums.py.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>

namespace fp8 {

enum class Element : int { BF16, FP16, FP32, E4M3, E5M2 };
enum class Encoding : int { E4M3, E5M2 };
enum class Producer : int { Rows, Columns, Norm, Activation, ActivationGrad, Gather, RoutedGrad, Stored };
enum class Activation : int { Silu, Gelu, GeluTanh, Relu, SquaredRelu };
enum class Policy : int { Guarded, Unguarded, Current, CurrentPow2, Fixed };
enum class Granularity : int { Tensor, Row, Block1x128, Block128x128, Mx };
enum class Stacking : int { BByRows, BByColumns, SummedRows };
enum class Status : int { Skipped, Clean, First, Overflow, Underflow, NonFinite };
enum class Role : int { Input, Weight, Output, GradOutput = 0, WeightedGrad = 1 };

// One cast's report. cuBLASLt reads scale_inv in place.
struct Stats {
  float scale_inv, scale, amax, status;
};

// One tensor's scaling state. target is fp8_max / 2**margin at the last update:
// zero while the scale is unset, negative if the scale came from elsewhere.
struct Slot {
  float scale, scale_inv, target, amax, peak;
  uint32_t casts, overflows, underflows, nonfinite;
};

// The slots of one role (input, weight, ...) of the layers that share a cast.
struct SlotSet {
  Slot* table = nullptr;
  const int32_t* layers = nullptr;
  int count = 0, slots_per_layer = 0, role = 0;
};

constexpr int kMaxParts = 4;
constexpr int kTile = 128;
// The tensor cores' own accumulator has about 14 bits, and drops the rest. So a longer sum is taken in parts.
constexpr int kTermsAtOnce = 4096;
constexpr int kMaxNormWidth = 8192;
constexpr int kMaxHeadWidth = 512;

// A rows x cols matrix that a kernel computes as it reads. All pointers and rows are 16-byte aligned.
struct Source {
  Producer producer;
  Element element;
  int64_t rows, cols;
  // Rows, Columns: the stacked matrices. Norm: x, weight, bias. Activation: pre-activation, gradient.
  // A forward activation may follow `plain_cols` columns that come from a third matrix, as they are.
  // Gather: the matrix, each row's int32 place in it, and each row's float32 weight.
  // RoutedGrad: as ActivationGrad, then each row's float32 weight and the inverse scale of its output.
  // Stored: E4M3 data and its float32 scales. `starts` has the shifts from a row, and from a column, to their scale.
  const void* parts[kMaxParts] = {};
  int64_t strides[kMaxParts] = {};
  int64_t starts[kMaxParts] = {};
  const float2* stats = nullptr;
  float weight_offset = 0;
  uint32_t group_rows = 0;  // a multiple of 8 that share one row of a norm's weight and bias; zero if all do
  int64_t plain_cols = 0;
  Activation activation = Activation::Silu;
  bool gated = false;
  int64_t gate_at = 0, up_at = 0;    // the first column of each in a pre-activation
  int64_t output_at[3] = {};         // the first column of each of the producer's outputs
  Element rounding = Element::FP32;  // float32 matrices are first rounded to this type
  const Stats* quantized_pre = nullptr;
  int64_t gathered_rows = 0;  // of the matrix; any other place gives zeros
  float* row_dots = nullptr;  // [tile columns, rows], which RoutedGrad writes
};

// Where one matrix goes: as it is and transposed, each padded with zeros to its stride. Either may be null.
struct Target {
  uint8_t* row = nullptr;
  uint8_t* col = nullptr;
  void* row_scale = nullptr;
  void* col_scale = nullptr;
  int64_t row_stride = 0, col_stride = 0, cols = 0;
  Encoding encoding = Encoding::E4M3;
};

struct Outputs {
  Target main;
  Target hidden;               // ActivationGrad can also rebuild the activation's output
  float* tile_sums = nullptr;  // [tile rows, main.cols]
};

struct TensorCast {
  Policy policy;
  float target;
  SlotSet slots;
  Slot* amax_out = nullptr;  // the table to record in: the slots' own, a copy of it, or none
  Stats* stats = nullptr;    // read under Policy::Fixed, written otherwise
  const Stats* hidden_stats = nullptr;
  const int32_t* refresh = nullptr;  // if it holds zero and stats has a scale, the outputs stay as they are
  uint4* partials = nullptr;         // one per tile, at least one
};

// Casts whose outcome is still to be recorded.
struct Reports {
  int count;
  SlotSet slots[kMaxParts];
  const Stats* stats[kMaxParts];
};

struct LineCast {
  Granularity granularity;
  bool pow2;
  uint32_t* maxima = nullptr;  // line_cast_scratch() words
};

struct Norm {
  Element element, addend_element;  // under autocast, 16-bit results are added to a float32 stream
  int64_t rows, cols;
  int groups;  // equal runs of rows, each with its own row of the weight and of the bias
  const void *x, *weight, *bias;
  float weight_offset;
  bool centered;
  float2* stats;  // mean and 1 / deviation
};

// Rows of a head's width, under three leading dimensions.
struct Strided {
  const void* data;
  Element element;
  int64_t strides[3];
};

// The queries, or the keys. `out` is contiguous.
struct Heads {
  Strided x, dy, cos, sin;
  uint32_t sizes[3];
  void* out;
  Element out_element;
  int blocks;
  const void* weight;  // of an RMSNorm that comes first, if there is one
  float weight_offset, eps;
  float* weight_partials;  // [blocks, width]
};

// Of the first `rotary_dim` columns, column j is rotated together with column j + rotary_dim / 2.
struct Rotary {
  int width, rotary_dim;
  bool half_tables;  // both columns of a pair read the same entry
  Heads heads[2];
};

// The softmax takes inner * data, or with a soft cap outer * tanh(inner * data). Columns from `classes` on are padding.
struct Logits {
  const void* data;
  Element element;
  int64_t rows, cols, classes;
  const int64_t* labels;
  float inner, outer;  // outer is zero without a cap
};

// total[rows[i]] += values[i] * dense[cols[i]], for each of the entries. Those of one row are neighbours.
struct SparseGemm {
  void* total;
  const void* dense;
  Element total_element, dense_element;
  int64_t total_rows, dense_rows, width, entries;
  const int64_t *rows, *cols;
  const float* values;
};

// out[token] = the sum over its choices of weight * matrix[place]. A place that is no row adds nothing.
struct Combine {
  const void* matrix;
  Element element;
  int64_t rows, cols, tokens;
  int choices;
  const int32_t* places;
  const float* weights;  // null for ones
  void* out;
  Element out_element;
};

// See fp8autocast/kernels/routing.py. `counts` is scratch of kRouteWarps numbers for each expert.
constexpr int kRouteWarps = 32;
struct Route {
  const int64_t* chosen;
  int slot_count, choices, expert_count, tile_count;
  int32_t *counts, *rows, *slots, *tokens, *experts, *starts;
};

struct HistoryTable {
  Slot* slots;
  float* history;
  int slots_per_layer, length;
  float target;
};

struct Update {
  HistoryTable forward, backward;
  const int32_t* layers;  // null for all
  int count;
  bool most_recent, calibrating;
};

struct Operand {
  const void *data, *scale;
  Encoding encoding;
  Granularity granularity;
};

// out[m, n] = a[m, k] @ b[n, k].T + bias
struct Gemm {
  Operand a, b;
  int64_t m, n, k;
  const void* bias;
  void* out;
  Element element;
  bool fast_accum;
  bool accumulate;  // adds to what `out` holds
};

// out[m, n] = a[m, k] @ b[n, k].T for each of `count` experts; see Stacking in fp8autocast/kernels/enums.py.
struct GroupedGemm {
  Operand a, b;  // with one scale, that is the cast's Stats
  int m, n, k, b_rows, b_cols, count;
  const int32_t *experts, *starts;
  Stacking stacking;
  void* out;
  Element element;
  bool fast_accum;
};

// out = factor * (part * mask) @ thin, or with that transposed. The part has `cols` columns of `data`, from `start` on.
struct ThinGemm {
  const uint8_t* data;
  Encoding encoding;
  int64_t rows, cols, start, stride;
  const float* scale;
  int64_t row_stride, step_stride;  // to the scale of the next row, and of the next 128 columns
  const uint8_t* mask;
  int64_t mask_stride;
  const void* thin;
  Element thin_element;
  int64_t rank, thin_strides[2];
  bool transposed;
  float factor;
  float* partials;
  void* out;
  Element element;
};

__host__ __device__ constexpr bool is_activation_grad(Producer producer) {
  return producer == Producer::ActivationGrad || producer == Producer::RoutedGrad;
}

__host__ __device__ constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
__host__ __device__ constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

void check(cudaError_t status);
int device_attribute(cudaDeviceAttr);
int multiprocessors();
bool has_dependent_launch();

void tensor_cast(const Source&, const Outputs&, const TensorCast&, cudaStream_t);
void record_casts(const Reports&, cudaStream_t);
// Records the amax of an E4M3 matrix whose rows have these inverse scales.
void record_rows(const float* inverses, int64_t rows, const SlotSet&, cudaStream_t);
int64_t line_cast_scratch(const Source&, const Outputs&, Granularity);
void line_cast(const Source&, const Outputs&, const LineCast&, cudaStream_t);
// With `mark_zeros`, a row of zeros gets an inverse scale of zero.
void row_cast(const Source&, const Target&, bool pow2, cudaStream_t, bool mark_zeros = false);
void transpose_bytes(const uint8_t* data, int64_t rows, int64_t stride, const Target&, cudaStream_t);
void sum_rows(const float* partials, int64_t rows, int64_t cols, void* out, Element, cudaStream_t);

// With `addend`, it normalises `sum` = x + addend. With `residual_grad`, that is added to dx.
// An addend of another type than x gets `d_addend`, which is dx in that type.
void norm_forward(const Norm&, float eps, const void* addend, void* sum, void* y, cudaStream_t);
int norm_backward_blocks(const Norm&);  // for each group; the partials are [blocks, groups, cols]
void norm_backward(const Norm&, const void* dy, const void* residual_grad, void* dx, void* d_addend,
                   float* weight_partials, float* bias_partials, cudaStream_t);

int rotary_blocks(int64_t heads, int width, bool keeps_sums);
void rotary(const Rotary&, bool backward, cudaStream_t);

void log_probs(const Logits&, float* result, float* normalizers, cudaStream_t);
void softmax_grad(const Logits&, const float* normalizers, const float* weights, const Outputs&, float* residuals,
                  cudaStream_t);
void rescale(const void* x, Element from, const float* factor, int64_t count, void* y, Element to, cudaStream_t);

void add_sparse_gemm(const SparseGemm&, cudaStream_t);

void combine(const Combine&, cudaStream_t);
// out[i] = values[places[i]] * factors[i], or zero for a place outside them.
void take(const void* values, Element, int64_t size, const int32_t* places, const float* factors, int64_t count,
          float* out, cudaStream_t);
void route(const Route&, cudaStream_t);
// Rows of FP8 bytes in another order, or their transpose. A place that is no row gives zeros.
void gather_bytes(const Source&, const Target&, cudaStream_t);

void update_scales(const Update&, cudaStream_t);

// `workspace` is asked for that many bytes of scratch memory.
void gemm(const Gemm&, int device, const std::function<void*(size_t)>& workspace, cudaStream_t);
// out = product[m, n] * a's row scales * b's + bias, for a float32 product that was made without them.
void scale_product(const Gemm&, const float* product, cudaStream_t);
void grouped_gemm(const GroupedGemm&, bool in_blocks, const std::function<float*(int64_t)>& scratch, cudaStream_t);
void thin_gemm(ThinGemm, const std::function<float*(int64_t)>& scratch, cudaStream_t);

}  // namespace fp8
