// SPDX-License-Identifier: MIT
// Care with CUDA's runtime: the current device, graph capture, second streams, and calls that may never
// return.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <memory>
#include <thread>

#include "shardwright/core/error.hpp"

namespace shardwright::detail::cuda {

inline std::string cuda_text(cudaError_t status, const char* call) {
  return text({call, " failed: ", cudaGetErrorString(status)});
}

/// For calls whose failure leaves nothing half done.
inline void require(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the caller's next check does not find it
  raise(BackendError(cuda_text(status, call), status));
}

/// Complete on return.
inline void copy_now(cudaStream_t stream, void* to, const void* from, Index bytes, cudaMemcpyKind kind) {
  require(cudaMemcpyAsync(to, from, static_cast<std::size_t>(bytes), kind, stream), "cudaMemcpyAsync");
  require(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  require(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

/// Whether the handle names another stream on each thread.
inline bool is_per_thread(cudaStream_t stream) {
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
  if (stream == nullptr) return true;
#endif
  return stream == cudaStreamPerThread;
}

/// Makes a device current for as long as it lives.
class OnDevice : Pinned {
 public:
  explicit OnDevice(int device) {
    if (cudaGetDevice(&before_) != cudaSuccess || before_ == device || cudaSetDevice(device) != cudaSuccess)
      before_ = -1;
  }
  ~OnDevice() {
    if (before_ >= 0) cudaSetDevice(before_);
  }

 private:
  int before_ = -1;
};

/// While it lives, this thread's queries and frees do not spoil a capture that they have no part in.
class RelaxedCapture : Pinned {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// A non-blocking stream, from `create` on.
class OwnedStream : Pinned {
 public:
  ~OwnedStream() {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  cudaStream_t create() {
    require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    return stream_;
  }

 private:
  cudaStream_t stream_ = nullptr;
};

/// A stream that takes work from another and gives it back, also during capture. It is made when first used.
class SideStream : Pinned {
 public:
  ~SideStream() {
    if (event_ != nullptr) cudaEventDestroy(event_);
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  cudaStream_t handle() const { return stream_; }

  /// Its later work waits for what is on `from` now.
  cudaError_t fork(cudaStream_t from) {
    cudaError_t status = cudaSuccess;
    // NCCL's few blocks should not queue behind the many of a kernel that packs. CUDA clamps the priority.
    if (stream_ == nullptr) status = cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, -100);
    if (status == cudaSuccess && event_ == nullptr)
      status = cudaEventCreateWithFlags(&event_, cudaEventDisableTiming);
    return status == cudaSuccess ? order(from, stream_) : status;
  }
  /// The later work of `into` waits for what is on this one now.
  cudaError_t join(cudaStream_t into) { return event_ == nullptr ? cudaSuccess : order(stream_, into); }

 private:
  cudaError_t order(cudaStream_t first, cudaStream_t second) {
    const cudaError_t status = cudaEventRecord(event_, first);
    return status == cudaSuccess ? cudaStreamWaitEvent(second, event_) : status;
  }

  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

/// Runs calls that wait with no deadline, such as cudaFree and ncclCommAbort, on a thread of their own. If
/// they have not returned when it is destroyed, the thread goes on alone.
class Background : Pinned {
 public:
  template <class Work>
  Background(int device, Work work)
      : thread_([device, work = std::move(work), done = done_] {
          cudaSetDevice(device);
          const RelaxedCapture relaxed;
          work();
          *done = true;
        }) {}
  ~Background() { is_done() ? thread_.join() : thread_.detach(); }

  bool is_done() const { return *done_; }

 private:
  std::shared_ptr<std::atomic<bool>> done_ = std::make_shared<std::atomic<bool>>(false);
  std::thread thread_;
};

}  // namespace shardwright::detail::cuda
