// SPDX-License-Identifier: MIT
#include "nccl/group.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "nccl/call.hpp"

namespace shardwright::emulator {
namespace {

/// What a group holds for one communicator. It becomes one operation on all of its streams.
struct Traffic {
  CommunicatorPointer communicator;
  std::vector<StreamPointer> streams{};
  std::vector<Request> requests{};
};

struct NamedTask {
  CommunicatorPointer communicator;
  const char* name;
  Task task;
};

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  /// In the order of each communicator's first use.
  std::vector<Traffic> traffic;
  std::vector<NamedTask> tasks;
};

Group& open_group() {
  thread_local Group group;
  return group;
}

void check_traffic(const Traffic& traffic) {
  const int rank = traffic.communicator->rank;
  const auto count_with_self = [&](Request::Kind kind) {
    return std::ranges::count_if(traffic.requests, [&](const Request& request) {
      return request.kind == kind && request.peer == rank;
    });
  };
  if (count_with_self(Request::Kind::send) != count_with_self(Request::Kind::receive)) {
    throw Failure(text("on rank ", rank, ", a send to itself and its receive are not in one group"));
  }
  check_overlap(traffic.requests, rank, traffic.communicator->clique->size());
}

/// Counts as one of the communicator's graph references for as long as it lives.
std::shared_ptr<void> graph_reference(const CommunicatorPointer& communicator) {
  ++communicator->graph_references;
  return {nullptr, [communicator](void* /*nothing*/) {
            --communicator->graph_references;
            announce_change();
          }};
}

bool is_connected(const std::vector<Traffic>& all) {
  return std::ranges::count_if(all, [](const Traffic& traffic) {
           return !connect(*traffic.communicator->clique, traffic.communicator->rank, traffic.requests);
         }) == 0;
}

void launch(const Traffic& traffic) {
  for (const StreamPointer& stream : traffic.streams) {
    if (stream->capture != traffic.streams.front()->capture) {
      throw NcclRefusal{ncclInvalidUsage, "the streams of a group must all be in one capture, or in none"};
    }
  }
  const auto reference = traffic.streams.front()->capture ? graph_reference(traffic.communicator) : nullptr;
  submit(traffic.streams, [communicator = traffic.communicator, requests = traffic.requests, reference] {
    // A graph keeps an aborted communicator's memory and flag, so its kernels only quit.
    if (communicator->clique->member(communicator->rank).status == Clique::Status::gone &&
        !communicator->ended) {
      throw Failure("launch of NCCL work whose communicator shares its abort flag with one that was aborted");
    }
    OperationPointer work = post_requests(communicator->clique, communicator->rank, requests);
    work->depend_on(std::exchange(communicator->last_work, work));
    return work;
  });
}

/// Returns whether the group's communicators block.
bool check_group(const Group& group) {
  if (!group.traffic.empty() && !group.tasks.empty()) {
    throw Failure(text(group.tasks.front().name, " shares a group with communication"));
  }
  const bool blocking =
      (group.tasks.empty() ? group.traffic.front().communicator : group.tasks.front().communicator)->blocking;
  const auto is_alike = [&](const auto& part) { return part.communicator->blocking == blocking; };
  check_argument(std::ranges::all_of(group.traffic, is_alike) && std::ranges::all_of(group.tasks, is_alike),
                 "a group mixes blocking and non-blocking communicators");
  std::ranges::for_each(group.traffic, check_traffic);
  return blocking;
}

void finish_now(const Group& group) {
  wait_until([&] { return is_connected(group.traffic); },
             [] { return "the first use of a connection waits for the peer"; });
  std::ranges::for_each(group.traffic, launch);
  for (const NamedTask& task : group.tasks) {
    ncclResult_t result = ncclInProgress;
    wait_until(
        [&] { return (result = task.task()) != ncclInProgress; },
        [&] { return text(task.name, " on rank ", task.communicator->rank, " waits for other ranks"); });
    if (result != ncclSuccess) throw NcclRefusal{result, text(task.name, " failed")};
  }
}

void leave_pending(const CommunicatorPointer& communicator, Task task) {
  communicator->polled = false;
  if (!communicator->pending) {
    communicator->pending = std::move(task);
    return;
  }
  communicator->pending = [first = std::move(communicator->pending), second = std::move(task)]() mutable {
    if (first) {
      if (const ncclResult_t result = first(); result != ncclSuccess) return result;
      first = nullptr;
    }
    return second();
  };
}

void finish_later(Group& group) {
  for (NamedTask& task : group.tasks) leave_pending(task.communicator, std::move(task.task));
  // The first communicator to be polled launches for all, which keeps their order on the streams.
  const auto unlaunched = std::make_shared<std::vector<Traffic>>(std::move(group.traffic));
  for (const Traffic& traffic : *unlaunched) {
    leave_pending(traffic.communicator, [unlaunched] {
      if (!is_connected(*unlaunched)) return ncclInProgress;
      for (const Traffic& part : std::exchange(*unlaunched, {})) {
        const bool aborted = !part.communicator->pending;
        if (!aborted) launch(part);
      }
      return ncclSuccess;
    });
  }
}

ncclResult_t end_if_outermost() {
  if (open_group().depth != 0) return ncclSuccess;
  Group group = std::exchange(open_group(), {});
  if (group.error != ncclSuccess) return group.error;
  if (group.traffic.empty() && group.tasks.empty()) return ncclSuccess;
  refuse_after_failure();
  if (check_group(group)) {
    finish_now(group);
    return ncclSuccess;
  }
  finish_later(group);
  return ncclInProgress;
}

}  // namespace

ncclResult_t add_to_group(const CommunicatorPointer& communicator, const StreamPointer& stream,
                          const Request& request) {
  std::vector<Traffic>& all = open_group().traffic;
  const auto found = std::ranges::find(all, communicator, &Traffic::communicator);
  Traffic& traffic = found != all.end() ? *found : all.emplace_back(Traffic{communicator});
  if (std::ranges::count(traffic.streams, stream) == 0) traffic.streams.push_back(stream);
  traffic.requests.push_back(request);
  return end_if_outermost();
}

ncclResult_t add_to_group(const CommunicatorPointer& communicator, const char* name, Task task) {
  open_group().tasks.push_back({communicator, name, std::move(task)});
  return end_if_outermost();
}

void spoil_open_group(ncclResult_t error) {
  if (open_group().depth != 0) open_group().error = error;
}

}  // namespace shardwright::emulator

using namespace shardwright::emulator;

ncclResult_t ncclGroupStart() {
  ++open_group().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return nccl_call([] {
    if (open_group().depth == 0) throw NcclRefusal{ncclInvalidUsage, "ncclGroupEnd has no ncclGroupStart"};
    if (--open_group().depth == 0) ++this_thread().counters.groups;
    return end_if_outermost();
  });
}
