// SPDX-License-Identifier: MIT
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <thread>

#include "core/failure.hpp"
#include "core/state.hpp"

/// The frame around every entry point of the runtime.
namespace shardwright::emulator {

/// Turns the exception in flight into an error code, and notes it as the thread's last error.
cudaError_t report_current_exception();

/// Runs `body` under the lock, even after a failure: for queries about the machine, and for clean-up.
template <class Body>
cudaError_t unconditional_call(Body body) {
  const std::lock_guard lock(state().mutex);
  try {
    if (this_thread().in_host_function) throw Failure("a host function called CUDA", cudaErrorNotPermitted);
    body();
    return cudaSuccess;
  } catch (...) {
    return report_current_exception();
  }
}

/// Runs `body` under the lock, unless there is a sticky error to return instead.
template <class Body>
cudaError_t runtime_call(Body body) {
  return unconditional_call([&] {
    refuse_after_failure();
    body();
  });
}

/// As `runtime_call`, for a `body` that returns whether some work has finished.
template <class Body>
cudaError_t query_call(Body body) {
  bool finished = false;
  const cudaError_t error = runtime_call([&] {
    ++this_thread().counters.queries;
    finished = body();
  });
  if (error != cudaSuccess || finished) return error;
  // The rank that the caller waits for may need this core.
  std::this_thread::yield();
  return cudaErrorNotReady;
}

inline void check_device(int device) {
  refuse_unless(device >= 0 && device < limits::device_count, cudaErrorInvalidDevice);
}

/// The place for a result. @throws Refusal if the caller gave none.
template <class T>
T& output(T* pointer) {
  refuse_unless(pointer != nullptr);
  return *pointer;
}

}  // namespace shardwright::emulator
