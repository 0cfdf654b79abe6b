// Hopper's barriers, tensor copies and warpgroup GEMMs. Tiles in shared memory have swizzled rows of 128 bytes.
#pragma once

#include <cuda.h>

#include "common.cuh"

namespace fp8 {

constexpr int kLineBytes = 128;

// Where byte `at` of a tile's row lies.
__device__ inline uint32_t swizzled(int row, int at) { return row * kLineBytes + (at ^ row % 8 * 16); }

// Opens once so many threads, and any bytes that were announced, have arrived. `phase` counts its openings.
struct Barrier {
  uint32_t address;

  __device__ void init(int count) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  __device__ void announce(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  __device__ void wait(uint32_t phase) const {
    asm volatile(
        "{ .reg .pred open; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; @!open bra AGAIN; }" ::"r"(
            address),
        "r"(phase % 2)
        : "memory");
  }
};

// Lets the copy engine see what this thread wrote to shared memory.
__device__ inline void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// What lies outside the matrix reads as zeros.
__device__ inline void load_tile(uint32_t to, const CUtensorMap& map, int row, int col, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(col), "r"(row), "r"(done.address)
      : "memory");
}

// What lies outside the matrix is dropped.
__device__ inline void store_tile(uint32_t from, const CUtensorMap& map, int matrix, int row, int col) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(col),
               "r"(row), "r"(matrix), "r"(from)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ inline void wait_until_all_but_one_store_has_read() {
  asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
}
__device__ inline void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

__device__ inline uint64_t descriptor_of(uint32_t tile) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62, kNextEightRows = uint64_t{8 * kLineBytes / 16} << 32;
  return kSwizzled | kNextEightRows | 1 << 16 | (tile & 0x3ffff) / 16;
}

#define FP8_FIRST_64                                                                                          \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, " \
  "%23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, " \
  "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FP8_NEXT_64                                                                                              \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, "    \
  "%85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, "    \
  "%105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, " \
  "%123, %124, %125, %126, %127"
#define FP8_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define FP8_SUMS_16(i) FP8_SUMS_4(i), FP8_SUMS_4(i + 4), FP8_SUMS_4(i + 8), FP8_SUMS_4(i + 12)
#define FP8_SUMS_64(i) FP8_SUMS_16(i), FP8_SUMS_16(i + 16), FP8_SUMS_16(i + 32), FP8_SUMS_16(i + 48)
#define FP8_WGMMA(types)                                                                                            \
  if constexpr (kCount == 64)                                                                                       \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32." types  \
                 " {" FP8_FIRST_64 "}, %64, %65, adds, 1, 1; }"                                                     \
                 : FP8_SUMS_64(0)                                                                                   \
                 : "l"(left), "l"(right), "r"(keeps));                                                              \
  else                                                                                                              \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0; wgmma.mma_async.sync.aligned.m64n256k32.f32." types \
                 " {" FP8_FIRST_64 ", " FP8_NEXT_64 "}, %128, %129, adds, 1, 1; }"                                  \
                 : FP8_SUMS_64(0), FP8_SUMS_64(64)                                                                  \
                 : "l"(left), "l"(right), "r"(keeps))

// Starts a[64, 128] @ b[2 * kCount, 128].T on four warps, each of which has 16 rows of the result. A lane's sums[i]
// is in row lane / 4 + i / 2 % 2 * 8 of those, and in column i / 4 * 8 + lane % 4 * 2 + i % 2.
template <Encoding kA, Encoding kB, int kCount>
__device__ inline void start_wgmma(float (&sums)[kCount], uint32_t a, uint32_t b, bool adds) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int at = 0; at < kLineBytes; at += 32) {
    const uint64_t left = descriptor_of(a) + at / 16, right = descriptor_of(b) + at / 16;
    const int keeps = adds || at;
    if constexpr (kA == Encoding::E5M2) {
      FP8_WGMMA("e5m2.e4m3");
    } else if constexpr (kB == Encoding::E5M2) {
      FP8_WGMMA("e4m3.e5m2");
    } else {
      FP8_WGMMA("e4m3.e4m3");
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void wait_for_all_but_one_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

template <int kCount>
__device__ inline void wait_for_wgmmas(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");  // no read may move above the wait
}

}  // namespace fp8
