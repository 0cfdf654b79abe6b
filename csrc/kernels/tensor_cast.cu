// Casts with one scale per tensor. One kernel serves both launches: the cast, then the guard,
// which returns at once or casts again. Current scaling is a first launch that only measures.
#include <algorithm>

#include "collector.cuh"
#include "guard.cuh"

namespace fp8 {
namespace {

// More blocks balance better; fewer leave the guard less to read.
constexpr int kWaves = 8;

template <class P>
using CollectorOf = Collector<P::kOutputs, kMayHaveGate<P>>;

// Returns the scale to cast again with, or zero if the first cast stands. Every block reaches the same verdict.
__device__ float run_guard(const TensorCast& cast, Encoding encoding, int partials) {
  const StoredScale stored = stored_scale(cast.slots, cast.target);
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  Measure seen{};
#pragma unroll 4
  for (int i = threadIdx.x; i < partials; i += kTileThreads) {
    const uint4 part = cast.partials[i];
    seen = merge(seen, {part.x, __uint_as_float(part.y), __uint_as_float(part.z), part.w});
  }
  seen = block_reduce(seen, merge);

  const float right = scale_for(seen.finite_bits, cast.target, cast.policy == Policy::CurrentPow2);
  Status status = judge(seen, stored, right, encoding);
  const bool stale = status == Status::First || status == Status::Overflow || status == Status::Underflow;
  const bool again =
      status != Status::Skipped && (cast.policy == Policy::Guarded ? stale : cast.policy != Policy::Unguarded);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    if (status != Status::Skipped && seen.amax_bits >= kInfinityBits) status = Status::NonFinite;
    const float scale = again ? right : stored.value, amax = __uint_as_float(seen.amax_bits);
    if (status == Status::Skipped)
      cast.stats->status = static_cast<float>(status);
    else
      *cast.stats = {inverse_for(seen.amax_bits, scale), scale, amax, static_cast<float>(status)};
    SlotSet reported = cast.slots;
    reported.table = cast.amax_out;
    if (reported.table) record(reported, amax, status);
  }
  return again ? right : 0.f;
}

// `partials` is zero in the first launch, and the first launch's block count in the guard's.
template <class P>
__global__ void __launch_bounds__(kTileThreads, P::kBlocks)
    fp8_tensor_cast(const __grid_constant__ Source s, const __grid_constant__ Outputs out,
                    const __grid_constant__ TensorCast cast, int partials) {
  extern __shared__ uint4 memory[];
  const bool is_guard = partials > 0;
#if __CUDA_ARCH__ >= 900
  // The guard may start, and read its slots, while the cast's last blocks run.
  if (!is_guard) cudaTriggerProgrammaticLaunchCompletion();
#endif
  float scale;
  if (is_guard) {
    scale = run_guard(cast, out.main.encoding, partials);
    if (scale == 0) return;
  } else if (cast.refresh && !*cast.refresh && cast.stats->scale != 0) {
    if (threadIdx.x == 0) cast.partials[blockIdx.x] = {kSkippedBits, 0, 0, 0};
    return;
  } else {
    scale = cast.policy == Policy::Fixed ? cast.stats->scale : stored_scale(cast.slots, cast.target).value;
  }
  const float hidden_scale = cast.hidden_stats ? cast.hidden_stats->scale : 1.f;
  const float min_normal = fp8_min_normal(out.main.encoding);

  Amax<typename P::Value> amax, finite;
  Measure seen{};
  float normal = 0;  // how many of the sampled values are
  CollectorOf<P> collector(s, out, !is_guard, memory);
  // Backwards, because what the previous kernel touched last is still in the cache.
  const int64_t tiles = tile_count(s.rows, s.cols);
  for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const uint32_t turn = is_guard ? index : tiles - 1 - index;
    const Tile tile(kGathers<P> ? Tile::by_strips(turn, s) : turn, s.cols);
    const auto on_row = [&](int patch, int i, const Vec<typename P::Value>(&values)[P::kOutputs]) {
#pragma unroll
      for (int o = 0; o < P::kOutputs; ++o) {
        if (!produces<kMayHaveGate<P>>(s, out, o)) continue;
        const Target& target = target_of(out, o);
        if (o < 2) {
          amax.add(values[o]), finite.add_if_finite(values[o]);
          float v[8];
          values[o].without_infinities().unpack(v);  // as `encode` does, so the compiler shares the work
#pragma unroll
          for (int j = i; j < 8; j += 4) {
            seen.nonzero += v[j] != 0 ? 1.f : 0.f;
            normal += fabsf(__fmul_rn(v[j], scale)) < min_normal ? 0.f : 1.f;
          }
          collector.add(o, patch == 0 && i == 0, values[o]);
        }
        const uint2 bytes = encode(values[o], o < 2 ? scale : hidden_scale, target.encoding);
        if (o < 2) store_row(s, target, o, tile, patch * 4 + i, bytes);
        collector.transposed[o][i] = bytes;
      }
    };
    walk<P>(s, tile, on_row, [&](int patch) { collector.end_patch(patch); });
    collector.end_tile(tile);
  }

  if (is_guard || cast.policy == Policy::Fixed) return;
  seen.amax_bits = amax.bits(), seen.finite_bits = finite.bits(), seen.subnormal = seen.nonzero - normal;
  seen = block_reduce(seen, merge);
  if (threadIdx.x == 0)
    cast.partials[blockIdx.x] = {seen.amax_bits, __float_as_uint(seen.subnormal), __float_as_uint(seen.nonzero),
                                 seen.finite_bits};
}

__global__ void fp8_record(const __grid_constant__ Reports reports) {
  const Stats* stats = reports.stats[threadIdx.x];
  record(reports.slots[threadIdx.x], stats->amax, static_cast<Status>(static_cast<int>(stats->status)));
}

__global__ void fp8_record_rows(const float* inverses, int64_t rows, const __grid_constant__ SlotSet slots) {
  uint32_t bits = 0;
#pragma unroll 16
  for (int64_t row = threadIdx.x; row < rows; row += blockDim.x) bits = max(bits, __float_as_uint(inverses[row]));
  const float amax = __uint_as_float(block_max(bits)) * fp8_max(Encoding::E4M3);
  if (threadIdx.x == 0) record(slots, amax, isfinite(amax) ? Status::Clean : Status::NonFinite);
}

}  // namespace

void tensor_cast(const Source& source, const Outputs& out, const TensorCast& cast, cudaStream_t stream) {
  with_producer<true>(source, [&](auto tag) {
    using P = typename decltype(tag)::type;
    constexpr int kBytes = CollectorOf<P>::kBytes;
    allow_shared_memory(fp8_tensor_cast<P>, kBytes);
    const int64_t tiles = std::max<int64_t>(tile_count(source.rows, source.cols), 1);
    const int64_t processors = multiprocessors(), resident = processors * P::kBlocks;
    const int blocks = static_cast<int>(ceil_div(tiles, ceil_div(tiles, resident * kWaves)));
    const bool current = cast.policy == Policy::Current || cast.policy == Policy::CurrentPow2;

    Outputs first = out;
    if (current) first.main.row = first.main.col = first.hidden.col = nullptr;
    fp8_tensor_cast<P><<<blocks, kTileThreads, kBytes, stream>>>(source, first, cast, 0);
    if (cast.policy == Policy::Fixed) return;

    // Every block of the guard reads all partials, so an idle guard is cheapest with few blocks.
    const int64_t guards = cast.policy == Policy::Unguarded ? 1 : std::min(tiles, current ? resident : processors);
    Outputs second = out;
    if (!current) second.hidden.col = nullptr;
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t launch{static_cast<unsigned>(guards), kTileThreads, kBytes, stream, &early,
                                    has_dependent_launch()};
    check(cudaLaunchKernelEx(&launch, fp8_tensor_cast<P>, source, second, cast, blocks));
  });
  check(cudaGetLastError());
}

void record_rows(const float* inverses, int64_t rows, const SlotSet& slots, cudaStream_t stream) {
  fp8_record_rows<<<1, 1024, 0, stream>>>(inverses, rows, slots);
  check(cudaGetLastError());
}

void record_casts(const Reports& reports, cudaStream_t stream) {
  if (reports.count) fp8_record<<<1, reports.count, 0, stream>>>(reports);
  check(cudaGetLastError());
}

}  // namespace fp8
