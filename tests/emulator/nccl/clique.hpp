// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <vector>

#include "core/operation.hpp"
#include "nccl/request.hpp"

namespace shardwright::emulator {

class Batch;

/// The ranks of one communicator, and the requests that they have enqueued and that have not met their
/// partners.
struct Clique {
  struct Posted {
    std::shared_ptr<Batch> batch;
    std::size_t index;
  };
  /// Requests meet strictly in the order in which they were enqueued.
  using Queue = std::list<Posted>;

  enum class Status : std::uint8_t { absent, active, broken, gone };
  struct Member {
    Status status = Status::absent;
    int device = 0;
    Queue collectives{};
    /// By peer.
    std::map<int, Queue> sends{};
    std::map<int, Queue> receives{};
  };

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  Member& member(int rank) { return members.at(static_cast<std::size_t>(rank)); }

  std::vector<Member> members;
  /// The connections that ranks have asked for: each is a rank, a peer and a kind. All collectives share one.
  std::set<std::tuple<int, int, Request::Kind>> connections;
};

/// Asks for the connections that `requests` need, and says whether the peers have asked for them too.
bool connect(Clique& clique, int rank, const std::vector<Request>& requests);

/// Makes the operation for one rank's group of requests, and shows them to the other ranks.
/// It finishes when each request has met its partners, or at once if the rank leaves.
OperationPointer post_requests(const std::shared_ptr<Clique>& clique, int rank,
                               std::vector<Request> requests);

/// Withdraws `rank` and all that it has posted.
void leave(Clique& clique, int rank);

}  // namespace shardwright::emulator
