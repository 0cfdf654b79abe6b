// A 128 x 128 tile in shared memory, read back by rows or by columns in one and the same shape.
// Four neighbouring lanes hold a line. Each has 16 values from its first half, and 16 from its second.
#pragma once

#include "common.cuh"

namespace fp8 {

constexpr int kLanesPerLine = 4, kHalfLine = kTile / 2, kRun = kHalfLine / kLanesPerLine;

__device__ inline int lane_in_line() { return threadIdx.x % kLanesPerLine; }

// One lane's share of a line: a run of two vectors from each half.
template <class T>
struct Share {
  Vec<T> runs[2][2];

  __device__ uint32_t amax_bits(int half) const {
    Amax<T> amax;
    amax.add(runs[half][0]), amax.add(runs[half][1]);
    return amax.bits();
  }

  // Every lane gets the sum of the whole line.
  __device__ float line_sum() const {
    float sum = 0, v[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      runs[i / 2][i % 2].unpack(v);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum += v[j];
    }
    sum += __shfl_xor_sync(kWarp, sum, 1);
    return sum + __shfl_xor_sync(kWarp, sum, 2);
  }
};

template <class T>
class Plane {
 public:
  __device__ void put(int row, int col, const Vec<T>& values) { vectors_[index(row, col)] = values; }

  __device__ Share<T> row(int row) const {
    Share<T> share;
#pragma unroll
    for (int i = 0; i < 4; ++i) share.runs[i / 2][i % 2] = vectors_[index(row, first_of(i, lane_in_line()))];
    return share;
  }

  // A warp must ask for eight neighbouring columns at once.
  __device__ Share<T> column(int col) const {
    Share<T> share;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Vec<T>& into = share.runs[i / 2][i % 2];
      if constexpr (sizeof(T) == 2) {
        // ldmatrix transposes four 8 x 8 matrices, whose 32 rows the lanes name. Rows 2q and 2q + 1 of each reach lane
        // q.
        const int lane = threadIdx.x % 32, row = first_of(i, lane % 8 / 2) + lane / 8 * 2 + lane % 2;
        const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(vectors_ + index(row, col)));
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(into.quads[0].x), "=r"(into.quads[0].y), "=r"(into.quads[0].z), "=r"(into.quads[0].w)
                     : "r"(address)
                     : "memory");
      } else {
#pragma unroll
        for (int j = 0; j < 8; ++j)
          into.packed(j) = __uint_as_float(vectors_[index(first_of(i, lane_in_line()) + j, col)].word(col % 8));
      }
    }
    return share;
  }

 private:
  // Where in its line the i-th vector of a lane begins.
  __device__ static int first_of(int i, int lane) { return i / 2 * kHalfLine + lane * kRun + i % 2 * 8; }

  // The swizzle spreads both kinds of read over the banks.
  __device__ static int index(unsigned row, unsigned col) {
    return row * (kTile / 8) + (col / 8 ^ (row % 2 | row / kRun % 4 * 2));
  }

  Vec<T> vectors_[kTile * kTile / 8];
};

}  // namespace fp8
