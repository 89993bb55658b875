// SPDX-License-Identifier: MIT
// Small calls on one host. A rank posts a copy of its input with its call, and makes its own output from the
// copies of its peers. No rank touches another's buffers, so the call ends without a second handshake.
#pragma once

#include "shardwright/comm/arguments.hpp"

namespace shardwright::detail {

/// The jobs of such a call. A copy has the strides of the whole tensor, which every rank knows.
class EagerBinding {
 public:
  /// The largest tensor that goes this way, given that for two ranks. A rank may read all its peers' copies.
  static constexpr Index most_bytes(Index for_two, int ranks) {
    return greater(for_two / greater(ranks - 1, 1) / 64 * 64, 256);
  }

  /// Whether it takes the schedule. Every rank gives the same answer.
  [[gnu::noinline]] bool load(const Schedule& schedule, Index for_two, int ranks) {
    schedule_ = &schedule;
    ranks_ = ranks;
    bytes_ = 0;
    if (schedule.local || schedule.form == Form::any)
      return !schedule.local && schedule.rounds() == 1 && schedule.begins_with_barrier() &&
             schedule.only_relays_scratch;
    bytes_ = saturated_product(schedule.shape.product(), schedule.buffers[input_buffer].type.bytes);
    if (bytes_ > most_bytes(for_two, ranks)) return false;
    const Index jobs = 2 + schedule.all_receives.size();
    const Index operands = 2 + jobs + ranks + schedule.all_sources.size();
    jobs_ = JobList(jobs, operands, schedule.runs.arena());
    anchors_ = List<Anchor>(schedule.runs.arena());
    anchors_.reserve(operands);
    return true;
  }
  void unload() { *this = {}; }

  /// Of the whole tensor, and so the room that a copy needs.
  Index bytes() const { return bytes_; }

  /// With a `finisher`, the output is just what that rank's copy holds.
  [[gnu::noinline]] void bind(const Arguments& own, int finisher = -1) {
    const Schedule& schedule = *schedule_;
    jobs_.clear();
    anchors_.clear();
    first_ = end_ = packing_jobs_ = 0;
    if (bytes_ == 0) return;
    const ElementType& type = schedule.buffers[input_buffer].type;
    const Buffer copy{origin(), schedule.shape, schedule.shape.dense_strides()};
    const Buffer& input = own.buffers[input_buffer];
    const auto add_source = [&](int peer, const Box& box, bool is_copy) {
      jobs_.add_source(is_copy ? anchored(peer, operand_of(copy, box, type.bytes))
                               : operand_of(input, box, type.bytes));
    };
    const auto finish = [&](const Box& box) {
      jobs_.add_target(operand_of(own.buffers[output_buffer], box, type.bytes));
      jobs_.close();
    };

    if (schedule.form == Form::all_reduce || !schedule.all_sends.empty())
      bind_packing(input, copy, type.bytes);
    if (schedule.form == Form::all_reduce) {
      const Box whole = Box::whole(schedule.shape);
      jobs_.open(job_between(whole, type, type, finisher < 0 ? Combine::reduce : Combine::copy,
                             schedule.all_rounds.begin()));
      for (int peer = 0; finisher < 0 && peer < ranks_; ++peer)
        add_source(peer, whole, peer != schedule.rank);
      if (finisher >= 0) add_source(finisher, whole, true);
      return finish(whole);
    }
    for (const Receive& receive : schedule.all_receives) {
      const Box into = schedule.box(receive.into);
      if (into.size() == 0) continue;
      jobs_.open(job_between(into, type, type, receive.combine, schedule.all_rounds.begin()));
      for (const Source& source : schedule.sources(receive))
        add_source(source.peer, schedule.box(source.from), source.peer != schedule.rank);
      finish(into);
    }
  }

  /// Writes this rank's copy. `launch` runs a Batch.
  template <class Launch>
  void pack(std::byte* copy, const Launch& launch) {
    if (packing_jobs_ == 0) {
      if (first_ < end_)
        std::memcpy(copy + first_, dense_input_ + first_, static_cast<std::size_t>(end_ - first_));
      return;
    }
    const Batch batch = jobs_.batch(0, 1);
    batch.operands[1].data = copy;
    launch(batch);
  }

  /// The jobs that make the output, with each peer's copy at `copy_of(peer)`.
  template <class CopyOf>
  Batch batch(const CopyOf& copy_of) {
    Batch batch = jobs_.batch(packing_jobs_, jobs_.size());
    batch.whole_bytes = bytes_;
    for (const Anchor& anchor : anchors_)
      batch.operands[anchor.operand].data = copy_of(anchor.peer) + anchor.offset;
    return batch;
  }

 private:
  /// An operand that lies in a peer's copy.
  struct Anchor {
    int operand;
    int peer;
    Index offset;
  };

  /// Where a copy lies while jobs are made. No buffer is there.
  static std::byte* origin() { return reinterpret_cast<std::byte*>(64); }
  Operand anchored(int peer, const Operand& operand) {
    anchors_.push_back({jobs_.operands(), peer, operand.data - origin()});
    return operand;
  }

  [[gnu::noinline]] void bind_packing(const Buffer& input, const Buffer& copy, Index width) {
    if (input.extents.product() == 0) return;
    const Box whole = Box::whole(input.extents);
    const Dims dense = input.extents.dense_strides();
    for (int dim = 0; dim < whole.dims; ++dim) {
      if (input.extents[dim] == 1 || (input.strides[dim] == dense[dim] && copy.strides[dim] == dense[dim]))
        continue;
      packing_jobs_ = 1;
      return jobs_.add(job_of(whole, width, Combine::copy), operand_of(input, whole, width),
                       operand_of(copy, whole, width));
    }
    dense_input_ = input.data;
    end_ = input.extents.product() * width;
    if (schedule_->form == Form::all_reduce) return;
    first_ = std::exchange(end_, 0);
    for (const Send& send : schedule_->all_sends) {
      const Box box = schedule_->box(send.from);
      Index first = 0;
      Index last = 0;
      for (int dim = 0; dim < box.dims; ++dim) {
        first += box.at[dim].start * dense[dim];
        last += (box.at[dim].end() - 1) * dense[dim];
      }
      first_ = lesser(first_, first * width);
      end_ = greater(end_, (last + 1) * width);
    }
  }

  const Schedule* schedule_ = nullptr;
  int ranks_ = 0;
  Index bytes_ = 0;
  const std::byte* dense_input_ = nullptr;
  Index first_ = 0;  // the bytes of it that peers read lie between these
  Index end_ = 0;
  int packing_jobs_ = 0;  // 1 if the copy is more than a memcpy of `dense_input_`
  JobList jobs_;
  List<Anchor> anchors_;
};

}  // namespace shardwright::detail
