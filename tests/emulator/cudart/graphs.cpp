// SPDX-License-Identifier: MIT
#include <memory>
#include <utility>

#include "core/capture.hpp"
#include "core/handles.hpp"
#include "core/stream.hpp"
#include "cudart/call.hpp"

using namespace shardwright::emulator;

namespace {

struct ExecutableGraph {
  static constexpr const char* noun = "graph executable";

  std::shared_ptr<const Graph> graph;
  /// Launches of one executable never overlap, whatever their streams.
  OperationPointer last_launch;
};

Handles<cudaGraph_t, Graph>& graphs() { return immortal<Handles<cudaGraph_t, Graph>>(); }
Handles<cudaGraphExec_t, ExecutableGraph>& executables() {
  return immortal<Handles<cudaGraphExec_t, ExecutableGraph>>();
}

}  // namespace

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call([&] {
    refuse_unless(mode <= cudaStreamCaptureModeRelaxed);
    begin_capture(find_stream(stream), mode);
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return unconditional_call([&] {
    output(graph) = nullptr;
    Graph captured = end_capture(*find_stream(stream));
    refuse_after_failure();
    *graph = graphs().add(std::make_shared<Graph>(std::move(captured)));
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime_call([&] {
    const StreamPointer queue = find_stream(stream);
    refuse_unless(!queue->legacy || !captures_legacy_stream(queue->device), cudaErrorStreamCaptureImplicit);
    output(status) = !queue->capture               ? cudaStreamCaptureStatusNone
                     : queue->capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                                   : cudaStreamCaptureStatusActive;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies, const cudaGraphEdgeData** edges,
                                     size_t* dependency_count) {
  if (const cudaError_t error = cudaStreamIsCapturing(stream, status); error != cudaSuccess) return error;
  return runtime_call([&] {
    if (graph != nullptr || dependencies != nullptr || edges != nullptr || dependency_count != nullptr) {
      throw Failure("cudaStreamGetCaptureInfo is emulated for the status and the id only",
                    cudaErrorNotSupported);
    }
    if (const auto capture = find_stream(stream)->capture; capture && id != nullptr) *id = capture->id;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return unconditional_call([&] { std::swap(output(mode), this_thread().capture_mode); });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return runtime_call([&] {
    if (nodes != nullptr)
      throw Failure("cudaGraphGetNodes is emulated for the count only", cudaErrorNotSupported);
    output(count) = graphs().at(graph)->nodes.size();
  });
}

// The flags concern memory nodes, priorities and launches from the device, none of which a capture here can
// hold.
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return runtime_call([&] {
    refuse_unless(executable != nullptr && graph != nullptr);
    *executable =
        executables().add(std::make_shared<ExecutableGraph>(ExecutableGraph{graphs().at(graph), nullptr}));
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t stream) {
  return runtime_call([&] {
    refuse_unless(handle != nullptr);
    ExecutableGraph& executable = *executables().at(handle);
    const StreamPointer queue = find_stream(stream);
    if (queue->capture) queue->capture->invalidate(cudaErrorStreamCaptureUnsupported);
    executable.last_launch = replay(*executable.graph, *queue, executable.last_launch);
    ++this_thread().counters.graph_launches;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return unconditional_call([&] {
    refuse_unless(graph != nullptr);
    graphs().remove(graph);
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return unconditional_call([&] {
    refuse_unless(executable != nullptr);
    executables().remove(executable);
  });
}
