// SPDX-License-Identifier: MIT
// The machine's GPUs, and skipping a test for lack of them.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <shardwright/peer.cuh>

namespace testing {

inline void ok(cudaError_t status) {
  shardwright::detail::cuda::require(status, "a CUDA call of the test's");
}

inline int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

/// Ends the program with the status that Meson reports as a skip.
[[noreturn]] inline void skip(const std::string& reason) {
  std::printf("skipped: %s\n", reason.c_str());
  std::fflush(stdout);
  std::_Exit(77);
}

/// What `synchronize` is on each GPU back end.
template <class Device>
void synchronize(const Device& mesh, cudaStream_t stream) {
  mesh.backend().synchronize(stream, mesh.options().timeout);
}

inline void need_gpus(int count) {
  if (device_count() < count)
    skip(shardwright::detail::text({"this needs ", count, " GPUs, and there are ", device_count()}));
}

}  // namespace testing
