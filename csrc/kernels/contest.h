// Finds the fastest of several cuBLASLt kernels for one GEMM. They take turns on the model's own calls,
// and the times are read once they are there, so nothing runs twice and the host never waits.
#pragma once

#include <cublasLt.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "api.h"

namespace fp8 {

class Contest {
 public:
  // The first kernel runs unless another is clearly faster. All must give the same bits.
  explicit Contest(std::vector<cublasLtMatmulAlgo_t> kernels)
      : kernels_(std::move(kernels)), decided_(kernels_.size() == 1) {}

  // Calls launch(kernel) once.
  template <class Launch>
  void run(cudaStream_t stream, Launch launch) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (decided_ || is_capturing(stream)) return launch(kernels_[winner_]);
    if (turns_.size() == kRounds * kernels_.size()) {
      decide();
      return launch(kernels_[winner_]);
    }
    const auto& kernel = kernels_[turns_.size() % kernels_.size()];
    const Turn& turn = turns_.emplace_back();
    try {
      check(cudaEventRecord(turn.start.handle, stream));
      launch(kernel);
      check(cudaEventRecord(turn.end.handle, stream));
    } catch (...) {
      turns_.pop_back();
      throw;
    }
  }

 private:
  static constexpr size_t kRounds = 5;
  static constexpr float kClearlyFaster = 0.98f;

  struct Event {
    cudaEvent_t handle;
    Event() { check(cudaEventCreate(&handle)); }
    Event(const Event&) = delete;
    ~Event() { cudaEventDestroy(handle); }
  };
  struct Turn {
    Event start, end;
  };

  static bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    check(cudaStreamIsCapturing(stream, &status));
    return status != cudaStreamCaptureStatusNone;
  }

  static bool has_ended(const Turn& turn) {
    const cudaError_t status = cudaEventQuery(turn.end.handle);
    if (status == cudaErrorNotReady)
      cudaGetLastError();  // or the next launch could report it
    else
      check(status);
    return status == cudaSuccess;
  }

  // A median, since a kernel's first turn includes loading it, and the clock moves with the load.
  float milliseconds(size_t kernel) const {
    float times[kRounds];
    for (size_t round = 0; round < kRounds; ++round) {
      const Turn& turn = turns_[round * kernels_.size() + kernel];
      check(cudaEventElapsedTime(times + round, turn.start.handle, turn.end.handle));
    }
    std::sort(times, times + kRounds);
    return times[kRounds / 2];
  }

  void decide() {
    if (!std::all_of(turns_.rbegin(), turns_.rend(), has_ended)) return;
    float to_beat = kClearlyFaster * milliseconds(0);
    for (size_t kernel = 1; kernel < kernels_.size(); ++kernel)
      if (const float time = milliseconds(kernel); time < to_beat) winner_ = kernel, to_beat = time;
    decided_ = true;
    turns_.clear();
  }

  const std::vector<cublasLtMatmulAlgo_t> kernels_;
  bool decided_;
  size_t winner_ = 0;
  std::deque<Turn> turns_;
  std::mutex mutex_;
};

}  // namespace fp8
