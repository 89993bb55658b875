// SPDX-License-Identifier: MIT
#include "core/capture.hpp"

#include <algorithm>
#include <utility>

#include "core/failure.hpp"
#include "core/state.hpp"

namespace shardwright::emulator {
namespace {

struct Captures {
  std::vector<std::shared_ptr<Capture>> open;
  unsigned long long last_id = 0;
};

Captures& captures() { return immortal<Captures>(); }

template <class Predicate>
void invalidate_all(Predicate conflicts, cudaError_t code) {
  bool any = false;
  for (const std::shared_ptr<Capture>& capture : captures().open) {
    if (conflicts(*capture)) any = capture->invalidated = true;
  }
  refuse_unless(!any, code);
}

bool has_stream_on(const Capture& capture, int device, bool blocking_only) {
  return std::ranges::any_of(capture.streams, [&](const StreamPointer& stream) {
    return stream->device == device && (stream->blocking || !blocking_only);
  });
}

/// Whether every node leads to the frontier of the stream that began the capture.
bool all_joined(const Capture& capture) {
  const std::vector<Graph::Node>& nodes = capture.graph.nodes;
  std::vector<bool> joined(nodes.size());
  for (const std::size_t node : capture.streams.front()->frontier) joined[node] = true;
  for (std::size_t node = nodes.size(); node-- > 0;) {
    if (!joined[node]) return false;
    for (const std::size_t dependency : nodes[node].dependencies) joined[dependency] = true;
  }
  return true;
}

void merge_into(std::vector<std::size_t>& nodes, const std::vector<std::size_t>& more) {
  for (const std::size_t node : more) {
    if (std::ranges::find(nodes, node) == nodes.end()) nodes.push_back(node);
  }
}

}  // namespace

void Capture::invalidate(cudaError_t code) {
  invalidated = true;
  throw Refusal{code};
}

void begin_capture(const StreamPointer& stream, cudaStreamCaptureMode mode) {
  refuse_unless(!stream->legacy, cudaErrorStreamCaptureUnsupported);
  refuse_unless(!stream->capture, cudaErrorIllegalState);
  stream->capture = std::make_shared<Capture>();
  stream->capture->streams = {stream};
  stream->capture->mode = mode;
  stream->capture->thread = std::this_thread::get_id();
  stream->capture->id = ++captures().last_id;
  captures().open.push_back(stream->capture);
}

Graph end_capture(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.capture;
  refuse_unless(capture != nullptr, cudaErrorIllegalState);
  if (capture->streams.front().get() != &stream) capture->invalidate(cudaErrorStreamCaptureUnmatched);
  const bool joined = all_joined(*capture);
  close_capture(capture);
  refuse_unless(
      capture->mode == cudaStreamCaptureModeRelaxed || capture->thread == std::this_thread::get_id(),
      cudaErrorStreamCaptureWrongThread);
  refuse_unless(!capture->invalidated, cudaErrorStreamCaptureInvalidated);
  refuse_unless(joined, cudaErrorStreamCaptureUnjoined);
  return std::move(capture->graph);
}

void close_capture(const std::shared_ptr<Capture>& capture) {
  // The argument may be one of the pointers that the loop resets.
  const auto open = std::ranges::find(captures().open, capture);
  for (const StreamPointer& stream : std::exchange((*open)->streams, {})) {
    stream->capture = nullptr;
    stream->frontier.clear();
  }
  captures().open.erase(open);
}

void add_node(const std::vector<StreamPointer>& streams, Recipe recipe) {
  Capture& capture = *streams.front()->capture;
  refuse_unless(!capture.invalidated, cudaErrorStreamCaptureInvalidated);
  Graph::Node node{std::move(recipe), {}};
  for (const StreamPointer& stream : streams) merge_into(node.dependencies, stream->frontier);
  for (const StreamPointer& stream : streams) stream->frontier = {capture.graph.nodes.size()};
  capture.graph.nodes.push_back(std::move(node));
}

void join_capture(const StreamPointer& stream, const std::shared_ptr<Capture>& capture,
                  const std::vector<std::size_t>& frontier) {
  refuse_unless(!capture->streams.empty(), cudaErrorCapturedEvent);
  refuse_unless(!capture->invalidated, cudaErrorStreamCaptureInvalidated);
  if (stream->legacy) capture->invalidate(cudaErrorStreamCaptureImplicit);
  if (!stream->capture) {
    stream->capture = capture;
    capture->streams.push_back(stream);
  } else if (stream->capture != capture) {
    stream->capture->invalidated = true;
    capture->invalidate(cudaErrorStreamCaptureMerge);
  }
  merge_into(stream->frontier, frontier);
}

OperationPointer replay(const Graph& graph, Stream& stream, const OperationPointer& previous) {
  const auto start = std::make_shared<Operation>();
  start->depend_on(previous);
  enqueue(stream, start);
  auto end = std::make_shared<Operation>();
  std::vector<OperationPointer> operations;
  operations.reserve(graph.nodes.size());
  for (const Graph::Node& node : graph.nodes) {
    const OperationPointer& operation = operations.emplace_back(node.recipe());
    if (node.dependencies.empty()) operation->depend_on(start);
    for (const std::size_t dependency : node.dependencies) operation->depend_on(operations[dependency]);
    end->depend_on(operation);
  }
  enqueue(stream, end);
  return end;
}

bool captures_legacy_stream(int device) {
  return std::ranges::any_of(captures().open,
                             [&](const auto& capture) { return has_stream_on(*capture, device, true); });
}

void refuse_legacy_stream_during_capture(int device) {
  invalidate_all([&](const Capture& capture) { return has_stream_on(capture, device, true); },
                 cudaErrorStreamCaptureImplicit);
}

void refuse_device_wait_during_capture(int device) {
  invalidate_all([&](const Capture& capture) { return has_stream_on(capture, device, false); },
                 cudaErrorStreamCaptureUnsupported);
}

void refuse_unsafe_call_during_capture() {
  const cudaStreamCaptureMode mode = this_thread().capture_mode;
  if (mode == cudaStreamCaptureModeRelaxed) return;
  invalidate_all(
      [&](const Capture& capture) {
        if (capture.thread == std::this_thread::get_id()) return capture.mode != cudaStreamCaptureModeRelaxed;
        return mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
      },
      cudaErrorStreamCaptureUnsupported);
}

}  // namespace shardwright::emulator
