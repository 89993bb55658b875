// SPDX-License-Identifier: MIT
// Batches that are kept for a call that is repeated on the same buffers. Building a job takes as long as
// copying a few KiB, and from one such call to the next only the places of its messages differ.
#pragma once

#include "shardwright/core/job.hpp"

namespace shardwright::detail {

/// Where an operand lies in a peer's message.
struct Anchor {
  int peer = -1;  ///< -1 if it lies elsewhere
  Index offset = 0;
};

class Replays {
 public:
  Replays() = default;
  /// It never grows past this room.
  Replays(int steps, Index jobs, Index operands) : most_jobs_(jobs), most_operands_(operands) {
    kept_.grow_to(steps);
    jobs_.reserve(jobs);
    operands_.reserve(operands);
    anchors_.reserve(operands);
  }

  bool has_room() const { return most_jobs_ > 0; }
  void clear() {
    if (!std::exchange(is_used_, false)) return;
    for (Kept& kept : kept_) kept = {};
    jobs_.clear();
    operands_.clear();
    anchors_.clear();
  }

  bool has(Index step) const { return step < kept_.size() && kept_[static_cast<int>(step)].job_end >= 0; }

  /// Whether a step may be recorded now: `add` its jobs, and `close` it if they all found room.
  bool open(Index step) {
    if (step >= kept_.size() || kept_[static_cast<int>(step)].first_job >= 0) return false;
    open_ = &(kept_[static_cast<int>(step)] = {jobs_.size(), operands_.size()});
    return is_used_ = true;
  }
  /// `anchor_of(data)` gives an operand's Anchor.
  bool add(JobList& jobs, const auto& anchor_of) {
    if (jobs_.size() + jobs.size() > most_jobs_ || operands_.size() + jobs.operands() > most_operands_)
      return false;
    const Batch batch = jobs.batch(0, jobs.size());
    for (const Job& job : batch.jobs) jobs_.push_back(job).first_operand += operands_.size();
    for (int i = 0; i < jobs.operands(); ++i)
      anchors_.push_back(anchor_of(operands_.push_back(batch.operands[i]).data));
    return true;
  }
  void close() { *open_ = {open_->first_job, open_->first_operand, jobs_.size(), operands_.size()}; }

  /// With each peer's message at `message_of(peer)`. @pre has(step)
  Batch batch(Index step, const auto& message_of) {
    const Kept& kept = kept_[static_cast<int>(step)];
    for (int i = kept.first_operand; i < kept.operand_end; ++i)
      if (anchors_[i].peer >= 0) operands_[i].data = message_of(anchors_[i].peer) + anchors_[i].offset;
    return {jobs_.part(kept.first_job, kept.job_end - kept.first_job), operands_.begin()};
  }

 private:
  struct Kept {
    int first_job = -1;
    int first_operand = 0;
    int job_end = -1;  ///< -1 until the step is whole
    int operand_end = 0;
  };

  List<Kept> kept_;
  List<Job> jobs_;
  List<Operand> operands_;
  List<Anchor> anchors_;
  Kept* open_ = nullptr;
  Index most_jobs_ = 0;
  Index most_operands_ = 0;
  bool is_used_ = false;
};

}  // namespace shardwright::detail
