// SPDX-License-Identifier: MIT
// The entry points that make communicators.
#include <algorithm>
#include <cstring>
#include <tuple>
#include <vector>

#include "core/limits.hpp"
#include "nccl/call.hpp"
#include "nccl/group.hpp"

namespace shardwright::emulator {

/// The ranks' calls of one ncclCommSplit.
struct Split {
  struct Entry {
    int color;
    int key;
    int parent_rank;
    CommunicatorPointer child;
  };
  std::vector<Entry> entries;
};

namespace {

using Status = Clique::Status;

/// The ranks that have come with one unique id.
struct Meeting {
  std::shared_ptr<Clique> clique = std::make_shared<Clique>();
  std::shared_ptr<Splits> splits = std::make_shared<Splits>();
  int arrived = 0;
  bool shares_device = false;
};

struct Meetings {
  std::uint64_t last_id = 0;
  /// Those that still lack a rank.
  std::map<std::uint64_t, std::shared_ptr<Meeting>> open;
};

/// A child that is given no configuration has its parent's. Whether it has its parent's abort flag is the
/// parent's setting alone.
CommunicatorPointer make_communicator(int device, const ncclConfig_t* config,
                                      const Communicator* parent = nullptr) {
  auto made = std::make_shared<Communicator>();
  made->device = device;
  if (config != nullptr) {
    const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
    check_argument(config->magic == initial.magic,
                   "the configuration did not start as NCCL_CONFIG_INITIALIZER");
    check_argument(config->blocking == initial.blocking || config->blocking == 0 || config->blocking == 1,
                   "blocking must be 0 or 1");
    made->blocking = config->blocking != 0;
    made->shares = config->splitShare == 1;
  } else if (parent != nullptr) {
    made->blocking = parent->blocking;
    made->shares = parent->shares;
  }
  made->abort_flag =
      parent != nullptr && parent->shares ? parent->abort_flag : std::make_shared<Communicator::AbortFlag>();
  made->abort_flag->push_back(made);
  return made;
}

void take_seat(Meeting& meeting, Communicator& communicator, int rank) {
  for (const Clique::Member& member : meeting.clique->members) {
    if (member.status == Status::active && member.device == communicator.device) meeting.shares_device = true;
  }
  meeting.clique->member(rank) = {.status = Status::active, .device = communicator.device};
  ++meeting.arrived;
  communicator.clique = meeting.clique;
  communicator.splits = meeting.splits;
  communicator.rank = rank;
}

ncclResult_t initialize(ncclComm_t* handle, int ranks, const ncclUniqueId& id, int rank,
                        const CommunicatorPointer& communicator) {
  refuse_after_failure();
  check_argument(handle != nullptr && rank >= 0 && rank < ranks,
                 "the rank must be below the number of ranks");
  std::uint64_t number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  auto& open = immortal<Meetings>().open;
  const auto found = open.find(number);
  if (found == open.end()) throw Failure("the unique id is used up, or did not come from ncclGetUniqueId");

  const std::shared_ptr<Meeting> meeting = found->second;
  if (meeting->arrived == 0) meeting->clique->members.resize(static_cast<std::size_t>(ranks));
  if (meeting->clique->size() != ranks) {
    throw Failure(
        text("mismatch: a communicator is made with ", meeting->clique->size(), " ranks and with ", ranks));
  }
  if (meeting->clique->member(rank).status != Status::absent)
    throw Failure(text("two callers claim rank ", rank));
  take_seat(*meeting, *communicator, rank);
  if (meeting->arrived == ranks) open.erase(found);
  announce_change();

  *handle = communicators().add(communicator);
  return add_to_group(communicator, "ncclCommInitRank", [meeting, ranks] {
    if (meeting->arrived < ranks) return ncclInProgress;
    if (meeting->shares_device)
      throw NcclRefusal{ncclInvalidUsage, "two ranks of a communicator are on one device"};
    return ncclSuccess;
  });
}

/// Gives each child its clique and its rank. @pre Every rank of the parent has called.
void seat_children(Split& split) {
  auto& entries = split.entries;
  std::ranges::sort(entries, {}, [](const Split::Entry& entry) {
    return std::tuple(entry.color, entry.key, entry.parent_rank);
  });
  for (auto first = entries.begin(); first != entries.end();) {
    const auto last = std::ranges::upper_bound(first, entries.end(), first->color, {}, &Split::Entry::color);
    Meeting meeting;
    meeting.clique->members.resize(static_cast<std::size_t>(last - first));
    for (; first != last; ++first) {
      if (first->child) take_seat(meeting, *first->child, meeting.arrived);
    }
  }
}

}  // namespace
}  // namespace shardwright::emulator

using namespace shardwright::emulator;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call([&] {
    check_argument(id != nullptr, "the place for the id is null");
    auto& meetings = immortal<Meetings>();
    meetings.open[++meetings.last_id] = std::make_shared<Meeting>();
    *id = {};
    std::memcpy(id->internal, &meetings.last_id, sizeof meetings.last_id);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return nccl_call([&] {
    return initialize(communicator, ranks, id, rank, make_communicator(this_thread().device, config));
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(communicator, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommInitAll(ncclComm_t* handles, int ranks, const int* devices) {
  return nccl_call([&] {
    refuse_after_failure();
    check_argument(handles != nullptr && ranks > 0, "there must be at least one rank");
    Meeting meeting;
    meeting.clique->members.resize(static_cast<std::size_t>(ranks));
    std::vector<CommunicatorPointer> made;
    for (int rank = 0; rank < ranks; ++rank) {
      Communicator& communicator =
          *made.emplace_back(make_communicator(devices != nullptr ? devices[rank] : rank, nullptr));
      check_argument(communicator.device >= 0 && communicator.device < limits::device_count,
                     "no such device");
      take_seat(meeting, communicator, rank);
    }
    if (meeting.shares_device)
      throw NcclRefusal{ncclInvalidUsage, "two ranks of a communicator are on one device"};
    for (const CommunicatorPointer& communicator : made) *handles++ = communicators().add(communicator);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* child_handle,
                           ncclConfig_t* config) {
  return nccl_call([&] {
    const CommunicatorPointer parent = ready_communicator(handle);
    check_argument(child_handle != nullptr, "the place for the new communicator is null");
    check_argument(color >= 0 || color == NCCL_SPLIT_NOCOLOR, "a color must not be negative");
    ++this_thread().counters.splits;
    *child_handle = nullptr;
    const CommunicatorPointer child =
        color == NCCL_SPLIT_NOCOLOR ? nullptr : make_communicator(parent->device, config, parent.get());

    const auto [entry, is_first] = parent->splits->try_emplace(parent->split_count++);
    if (is_first) entry->second = std::make_shared<Split>();
    const std::shared_ptr<Split> split = entry->second;
    const std::size_t ranks = parent->clique->members.size();
    split->entries.push_back({color, key, parent->rank, child});
    if (split->entries.size() == ranks) {
      seat_children(*split);
      parent->splits->erase(entry);
    }
    announce_change();

    // NCCL 2.28 returns success even on a non-blocking parent, and writes the handle when the parent is ready
    // again.
    add_to_group(parent, "ncclCommSplit", [=] {
      if (split->entries.size() < ranks) return ncclInProgress;
      if (child) *child_handle = communicators().add(child);
      return ncclSuccess;
    });
    return ncclSuccess;
  });
}
