// SPDX-License-Identifier: MIT
#pragma once

#include <driver_types.h>

#include <cstddef>
#include <memory>
#include <thread>
#include <vector>

#include "core/operation.hpp"
#include "core/stream.hpp"

namespace shardwright::emulator {

struct Graph {
  static constexpr const char* noun = "graph";

  struct Node {
    Recipe recipe;
    /// Indices of earlier nodes.
    std::vector<std::size_t> dependencies;
  };
  std::vector<Node> nodes;
};

/// A graph in the making.
struct Capture {
  Graph graph;
  /// The stream that began it, then those that joined. Empty once it has ended.
  std::vector<StreamPointer> streams;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  unsigned long long id = 0;
  bool invalidated = false;

  /// Spoils the capture and throws `code` as a Refusal.
  [[noreturn]] void invalidate(cudaError_t code);
};

void begin_capture(const StreamPointer& stream, cudaStreamCaptureMode mode);

/// @post The streams have left the capture, unless the call came from the wrong stream.
Graph end_capture(Stream& stream);

/// Lets all streams leave `capture`.
void close_capture(const std::shared_ptr<Capture>& capture);

/// Adds a node after the frontiers of `streams`, and makes it their frontier.
void add_node(const std::vector<StreamPointer>& streams, Recipe recipe);

/// Makes `stream` wait for the nodes `frontier` of `capture`, drawing it into the capture if need be.
void join_capture(const StreamPointer& stream, const std::shared_ptr<Capture>& capture,
                  const std::vector<std::size_t>& frontier);

/// Enqueues fresh operations for the nodes of `graph` after `previous`, and returns their join.
OperationPointer replay(const Graph& graph, Stream& stream, const OperationPointer& previous);

/// Whether a blocking stream of `device` is capturing, which puts the legacy stream out of use.
bool captures_legacy_stream(int device);

/// Each of these throws the Refusal that CUDA documents, and invalidates the captures that are in the way.
void refuse_legacy_stream_during_capture(int device);
void refuse_device_wait_during_capture(int device);
/// For the calls that cudaThreadExchangeStreamCaptureMode terms potentially unsafe.
void refuse_unsafe_call_during_capture();

}  // namespace shardwright::emulator
