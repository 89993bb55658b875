// SPDX-License-Identifier: MIT
#include "nccl/clique.hpp"

#include <cstring>
#include <utility>

#include "core/failure.hpp"
#include "core/state.hpp"
#include "nccl/collectives.hpp"
#include "races/shadow.hpp"

namespace shardwright::emulator {
namespace {

using Kind = Request::Kind;
using Status = Clique::Status;

Clique::Queue& queue_of(Clique::Member& member, Kind kind, int peer) {
  if (kind == Kind::send) return member.sends[peer];
  return kind == Kind::receive ? member.receives[peer] : member.collectives;
}

bool agree(const Request& first, const Request& second) {
  if (first.count != second.count || first.type != second.type) return false;
  return !first.is_collective() ||
         (first.kind == second.kind && first.reduction == second.reduction && first.peer == second.peer);
}

}  // namespace

/// The stand-in for one NCCL kernel. Nothing is buffered: data moves only while all the partners' kernels
/// run.
class Batch : public Operation {
 public:
  Batch(std::shared_ptr<Clique> clique, int rank, std::vector<Request> requests)
      : clique_(std::move(clique)), rank_(rank), requests_(std::move(requests)), met_(requests_.size()) {}

  [[nodiscard]] const std::vector<Request>& requests() const { return requests_; }

 private:
  bool advance(Obstacles& obstacles) override {
    const Status status = clique_->member(rank_).status;
    if (status == Status::gone) return true;
    if (status == Status::broken) {
      obstacles.host_can_help = true;
      if (obstacles.describe) obstacles.explain(text("rank ", rank_, " has an error and needs an abort"));
      return false;
    }
    bool all_met = true;
    for (std::size_t index = 0; index < requests_.size(); ++index) {
      if (!met_[index] && !try_to_meet(index, obstacles)) all_met = false;
    }
    if (!all_met) return false;
    for (const Request& request : requests_) {
      record_access("NCCL", request.source, request.source_bytes(rank_, clique_->size()), false);
      record_access("NCCL", request.target, request.target_bytes(clique_->size()), true);
    }
    return true;
  }

  /// The first request of `queue`, or null. Drops those that a claimed failure has made void.
  static const Clique::Posted* head(Clique::Queue& queue) {
    while (!queue.empty() && queue.front().batch->finished()) queue.pop_front();
    return queue.empty() ? nullptr : &queue.front();
  }

  bool try_to_meet(std::size_t index, Obstacles& obstacles) {
    const Request& request = requests_[index];
    Clique::Queue& own = queue_of(clique_->member(rank_), request.kind, request.peer);
    if (const Clique::Posted* first = head(own); first->batch.get() != this || first->index != index)
      return false;

    // In rank order for a collective; the sender first otherwise.
    std::vector<Clique::Queue*> queues;
    bool ready = true;
    const auto add_partner = [&](int rank, Kind kind, int peer) {
      Clique::Queue& queue = queue_of(clique_->member(rank), kind, peer);
      queues.push_back(&queue);
      if (!is_ready(request, rank, head(queue), obstacles)) ready = false;
    };
    if (request.is_collective()) {
      for (int rank = 0; rank < clique_->size(); ++rank) add_partner(rank, request.kind, request.peer);
    } else {
      const int sender = request.kind == Kind::send ? rank_ : request.peer;
      const int receiver = request.kind == Kind::send ? request.peer : rank_;
      add_partner(sender, Kind::send, receiver);
      add_partner(receiver, Kind::receive, sender);
    }
    if (ready) transfer(request, queues);
    return ready;
  }

  bool is_ready(const Request& request, int rank, const Clique::Posted* partner, Obstacles& obstacles) const {
    const Status status = clique_->member(rank).status;
    const char* reason = nullptr;
    if (status == Status::gone) {
      obstacles.abandoned = true;
      reason = "whose communicator is gone";
    } else if (status == Status::broken || partner == nullptr) {
      obstacles.host_can_help = true;
      reason =
          partner == nullptr ? "which has not made the matching call" : "which has an asynchronous error";
    } else {
      if (const Request& other = partner->batch->requests_[partner->index]; !agree(request, other)) {
        throw Failure(text("mismatch: rank ", rank_, " calls ", request.describe(), " but rank ", rank,
                           " calls ", other.describe()));
      }
      if (partner->batch->started()) return true;
      const std::vector<OperationPointer>& earlier = partner->batch->dependencies();
      obstacles.needed.insert(obstacles.needed.end(), earlier.begin(), earlier.end());
      reason = "whose matching call is behind other work";
    }
    if (obstacles.describe) {
      obstacles.explain(text(request.describe(), " on rank ", rank_, " waits for rank ", rank, ", ", reason));
    }
    return false;
  }

  void transfer(const Request& request, const std::vector<Clique::Queue*>& queues) {
    std::vector<Buffers> buffers;
    buffers.reserve(queues.size());
    for (const Clique::Queue* queue : queues) {
      const auto& [batch, index] = queue->front();
      buffers.push_back(checked_buffers(batch->requests_[index], batch->rank_, clique_->size(),
                                        clique_->member(batch->rank_).device));
    }
    if (request.is_collective()) {
      perform_collective(request, buffers);
    } else if (request.count != 0) {
      std::memcpy(buffers[1].target, buffers[0].source, request.part_bytes());
    }
    for (Clique::Queue* queue : queues) {
      queue->front().batch->met_[queue->front().index] = true;
      queue->pop_front();
    }
    ++state().activity;
  }

  std::shared_ptr<Clique> clique_;
  int rank_;
  std::vector<Request> requests_;
  std::vector<bool> met_;
};

bool connect(Clique& clique, int rank, const std::vector<Request>& requests) {
  bool connected = true;
  const auto meet = [&](int peer, Kind own, Kind theirs) {
    if (clique.connections.emplace(rank, peer, own).second) announce_change();
    if (!clique.connections.contains({peer, rank, theirs})) connected = false;
  };
  for (const Request& request : requests) {
    if (request.kind == Kind::send) meet(request.peer, Kind::send, Kind::receive);
    if (request.kind == Kind::receive) meet(request.peer, Kind::receive, Kind::send);
    for (int peer = 0; request.is_collective() && peer < clique.size(); ++peer)
      meet(peer, Kind::all_reduce, Kind::all_reduce);
  }
  return connected || !state().connects_lazily;
}

OperationPointer post_requests(const std::shared_ptr<Clique>& clique, int rank,
                               std::vector<Request> requests) {
  auto batch = std::make_shared<Batch>(clique, rank, std::move(requests));
  std::size_t index = 0;
  for (const Request& request : batch->requests()) {
    queue_of(clique->member(rank), request.kind, request.peer).push_back({batch, index++});
  }
  announce_change();
  return batch;
}

void leave(Clique& clique, int rank) {
  clique.member(rank) = {.status = Status::gone};
  announce_change();
}

}  // namespace shardwright::emulator
