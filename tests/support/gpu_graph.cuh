// SPDX-License-Identifier: MIT
// A stream and a captured graph that clean up after themselves.
#pragma once

#include "support/gpus.cuh"

namespace testing {

class Stream : shardwright::detail::Pinned {
 public:
  Stream() { ok(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
  ~Stream() { cudaStreamDestroy(handle); }
  cudaStream_t handle = nullptr;
};

class Graph : shardwright::detail::Pinned {
 public:
  /// What `work()` enqueues on `stream`.
  template <class Work>
  Graph(cudaStream_t stream, const Work& work) : stream_(stream) {
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    work();
    ok(cudaStreamEndCapture(stream, &graph_));
    ok(cudaGraphInstantiate(&executable_, graph_));
  }
  ~Graph() {
    cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
  }

  void replay() const { ok(cudaGraphLaunch(executable_, stream_)); }

 private:
  cudaStream_t stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace testing
