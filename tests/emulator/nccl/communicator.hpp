// SPDX-License-Identifier: MIT
#pragma once

#include <nccl.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "core/handles.hpp"
#include "core/operation.hpp"
#include "core/state.hpp"
#include "nccl/clique.hpp"

namespace shardwright::emulator {

/// The rest of a call that cannot finish by itself. It never blocks, and returns ncclInProgress until it is
/// done.
using Task = std::function<ncclResult_t()>;

/// The calls of ncclCommSplit on the ranks of one communicator, by their number.
using Splits = std::map<std::size_t, std::shared_ptr<struct Split>>;

/// One rank's end of a communicator.
struct Communicator {
  /// The communicators that one abort stops.
  using AbortFlag = std::vector<std::weak_ptr<Communicator>>;

  static constexpr const char* noun = "communicator";

  std::shared_ptr<Clique> clique;
  int rank = 0;
  int device = 0;
  bool blocking = true;
  bool finalized = false;
  /// Its handle has been destroyed or aborted.
  bool ended = false;

  /// The splitShare setting: whether its children have its abort flag.
  bool shares = false;
  std::shared_ptr<AbortFlag> abort_flag;
  /// The captured groups of calls that still exist, in a capture, a graph or an executable.
  int graph_references = 0;

  ncclResult_t async_error = ncclSuccess;
  /// While this is set, a non-blocking communicator is in progress. Only polling moves it on.
  Task pending;
  bool polled = false;

  /// NCCL runs a communicator's kernels one after another, whatever their streams.
  OperationPointer last_work;

  std::shared_ptr<Splits> splits;
  std::size_t split_count = 0;
};
using CommunicatorPointer = std::shared_ptr<Communicator>;

inline Handles<ncclComm_t, Communicator>& communicators() {
  return immortal<Handles<ncclComm_t, Communicator>>();
}

}  // namespace shardwright::emulator
