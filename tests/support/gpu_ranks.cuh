// SPDX-License-Identifier: MIT
// Ranks with a GPU and a communicator each, as threads of this process.
#pragma once

#include <shardwright/nccl.cuh>

#include "support/gpus.cuh"

namespace testing {

inline void ok(ncclResult_t result) {
  if (result != ncclSuccess && result != ncclInProgress) throw std::runtime_error(ncclGetErrorString(result));
}

/// Waits until a non-blocking communicator can be used.
inline void await_ready(ncclComm_t communicator) {
  ncclResult_t state = ncclInProgress;
  for (; state == ncclInProgress; std::this_thread::yield()) ok(ncclCommGetAsyncError(communicator, &state));
  ok(state);
}

inline ncclConfig_t nccl_config(bool blocking, bool shares = false) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking ? 1 : 0;
  config.splitShare = shares ? 1 : 0;
  return config;
}

class GpuRank {
 public:
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;

  GpuRank(int device, int rank, int ranks, const ncclUniqueId& id, ncclConfig_t config) {
    ok(cudaSetDevice(device));
    ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    ok(ncclCommInitRankConfig(&communicator, ranks, id, rank, &config));
    await_ready(communicator);
  }
  GpuRank(const GpuRank&) = delete;
  GpuRank& operator=(const GpuRank&) = delete;
  ~GpuRank() {
    ncclCommDestroy(communicator);
    cudaStreamDestroy(stream);
  }
};

inline ncclUniqueId unique_id() {
  ncclUniqueId id;
  ok(ncclGetUniqueId(&id));
  return id;
}

/// Calls `body(GpuRank&)` on a thread for each of the first `ranks` GPUs, and rethrows the first exception.
template <class Body>
void on_gpus(int ranks, bool blocking, const Body& body) {
  need_gpus(ranks);
  const ncclUniqueId id = unique_id();
  shardwright::detail::threads::Launcher(ranks).run([&](int rank) {
    GpuRank own(rank, rank, ranks, id, nccl_config(blocking));
    body(own);
  });
}

}  // namespace testing
