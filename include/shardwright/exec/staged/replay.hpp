// SPDX-License-Identifier: MIT
// Batches that are kept for a call that is repeated on the same buffers. Building a job takes as long as
// copying a few KiB, and from one such call to the next only the places of its messages differ.
#pragma once

#include <vector>

#include "shardwright/comm/concepts.hpp"

namespace shardwright::detail {

/// Where an operand lies in a peer's message.
struct Anchor {
  int peer = -1;  ///< -1 if it lies elsewhere
  Index offset = 0;
};

class Replays {
 public:
  /// It never grows past this room.
  Replays(int batches, Index jobs, Index operands) : kept_(static_cast<std::size_t>(batches)) {
    jobs_.reserve(static_cast<std::size_t>(jobs));
    operands_.reserve(static_cast<std::size_t>(operands));
    anchors_.reserve(operands_.capacity());
  }

  void clear() {
    if (jobs_.empty()) return;
    for (Kept& kept : kept_) kept = {};
    jobs_.clear();
    operands_.clear();
    anchors_.clear();
  }

  bool has(int number) const { return number < std::ssize(kept_) && at(number).jobs > 0; }

  /// Keeps all of `jobs`, if there is room. `anchor_of(data)` gives an operand's Anchor.
  template <class AnchorOf>
  void keep(int number, JobList& jobs, const AnchorOf& anchor_of) {
    const Batch batch = jobs.batch(0, jobs.size());
    const auto operands = static_cast<std::size_t>(jobs.operands());
    if (number >= std::ssize(kept_) || jobs_.size() + batch.jobs.size() > jobs_.capacity() ||
        operands_.size() + operands > operands_.capacity())
      return;
    kept_[static_cast<std::size_t>(number)] = {jobs_.size(), batch.jobs.size(), operands_.size(), operands};
    for (const Job& job : batch.jobs) jobs_.push_back(job);
    for (const Operand& operand : std::span(batch.operands, operands)) {
      operands_.push_back(operand);
      anchors_.push_back(anchor_of(operand.data));
    }
  }

  /// With each peer's message at `message_of(peer)`. @pre has(number)
  template <class MessageOf>
  Batch batch(int number, const MessageOf& message_of) {
    const Kept& kept = at(number);
    for (std::size_t i = kept.first_operand; i < kept.first_operand + kept.operands; ++i)
      if (anchors_[i].peer >= 0) operands_[i].data = message_of(anchors_[i].peer) + anchors_[i].offset;
    return {{&jobs_[kept.first_job], kept.jobs}, &operands_[kept.first_operand]};
  }

 private:
  struct Kept {
    std::size_t first_job = 0;
    std::size_t jobs = 0;
    std::size_t first_operand = 0;
    std::size_t operands = 0;
  };

  const Kept& at(int number) const { return kept_[static_cast<std::size_t>(number)]; }

  std::vector<Kept> kept_;
  std::vector<Job> jobs_;
  std::vector<Operand> operands_;
  std::vector<Anchor> anchors_;
};

}  // namespace shardwright::detail
