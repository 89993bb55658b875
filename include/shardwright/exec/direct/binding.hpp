// SPDX-License-Identifier: MIT
// Turns a schedule into this rank's share of the work, once every rank's buffers are known.
#pragma once

#include "shardwright/comm/arguments.hpp"

namespace shardwright::detail {

/// Which buffers of its peers a rank can address. Each is one bit, so that they make sets.
enum PeerAccess : unsigned {
  all_buffers = 1,
  outputs_only = 2,
  inputs_only = 4,
  exposed_buffers = 8,  ///< those that `for_exposed` names on that peer
};

/// Each transfer is carried out once, by one of its two ranks. A sender pushes copies, since it can then read
/// once for all who want the same. A receiver pulls what it reduces, and stores the result straight to the
/// ranks that the next round would pass it on to. A phase is the rounds that need no barrier between them.
class DirectBinding {
 public:
  /// The jobs of one round.
  struct Part {
    int round;
    int phase;
    int job_end = 0;
  };

  [[gnu::noinline]] void load(const Schedule& schedule) {
    schedule_ = &schedule;
    Arena* arena = schedule.runs.arena();
    const Index transfers = Index{schedule.all_sends.size()} + schedule.all_receives.size();
    jobs_ = JobList(transfers, 2 * transfers + schedule.all_sources.size(), arena);
    parts_ = List<Part>(arena);
    // The handshake is a barrier.
    for (int round = schedule.begins_with_barrier() ? 1 : 0; round < schedule.rounds(); ++round) {
      const Dependence dependence = schedule.all_rounds[round].dependence;
      if (dependence != Dependence::relays)
        parts_.push_back({round, parts_.empty() ? 0 : phases() - (dependence == Dependence::none ? 1 : 0)});
    }
  }
  void unload() { *this = {}; }

  int phases() const { return parts_.empty() ? 1 : parts_.back().phase + 1; }
  const List<Part>& parts() const { return parts_; }
  Batch batch(int part) {
    Batch batch = jobs_.batch(part == 0 ? 0 : parts_[part - 1].job_end, parts_[part].job_end);
    batch.whole_bytes = written_bytes_;
    return batch;
  }

  /// Enough, too, for the schedules of smaller shapes.
  Index workspace_bytes() const { return schedule_->only_relays_scratch ? 0 : schedule_->scratch_bytes; }

  /// Calls `visit(buffer)` for each of this rank's that a peer touches, if all bind with `exposed_buffers`.
  void for_exposed(const auto& visit) const {
    const Schedule& schedule = *schedule_;
    for (int round = schedule.begins_with_barrier() ? 1 : 0; round < schedule.rounds(); ++round) {
      const bool relays = schedule.all_rounds[round].dependence == Dependence::relays;
      if (const int fused = schedule.all_rounds[round].fused; fused >= 0) {
        visit(remote_side(schedule.row_transfers[fused]).buffer);
        continue;
      }
      for (const Send& send : schedule.sends(round))
        if (send.pulled && !relays) visit(send.from.buffer);
      for (const Receive& receive : schedule.receives(round))
        if (receive.combine == Combine::copy && (relays || !receive.pulled) &&
            schedule.sources(receive)[0].peer != me())
          visit(receive.into.buffer);
    }
  }

  /// The set of PeerAccess with which it can run this rank's schedule.
  unsigned sufficient_access() const {
    const Schedule& schedule = *schedule_;
    if (const int fused = schedule.all_rounds[0].fused; fused >= 0)
      return all_buffers |
             (schedule.row_transfers[fused].combine == Combine::copy ? outputs_only : inputs_only);
    for (const Round& round : schedule.all_rounds)
      if (round.dependence == Dependence::relays) return all_buffers;
    if (phases() > 1) return all_buffers;
    for (const Receive& receive : schedule.all_receives)
      if (receive.combine != Combine::copy && receive.source_count > 0) return all_buffers | inputs_only;
    return all_buffers | outputs_only | inputs_only;
  }

  /// `arguments[r]` are rank r's. A local schedule reads only its own.
  [[gnu::noinline]] void bind(const Arguments* const* arguments, PeerAccess access = all_buffers) {
    arguments_ = arguments;
    access_ = access;
    jobs_.clear();
    for (Part& part : parts_) {
      if (access == all_buffers && (schedule_->form == Form::broadcast || schedule_->form == Form::scatter)) {
        bind_from_root();
      } else if (schedule_->all_rounds[part.round].fused < 0) {
        const int first = jobs_.size();
        bind_round(part.round);
        jobs_.order_blocks(first);
      }
      part.job_end = jobs_.size();
    }
    written_bytes_ = 0;
    if (phases() == 1)
      for (const Job& job : jobs_.batch(0, jobs_.size()).jobs)
        written_bytes_ += job.elements() * job.width * job.targets;
  }

 private:
  int me() const { return schedule_->rank; }
  Operand operand(int rank, const Region& region) const {
    return operand_in(*schedule_, region, *arguments_[rank]);
  }

  static Index dense_bytes(const Job& loops, const Operand& operand) {
    Index bytes = loops.width;
    for (int loop = 0; loop < loops.depth; ++loop) {
      if (operand.stride[loop] != bytes || loops.extent[loop] <= 1) continue;
      bytes *= loops.extent[loop];
      loop = -1;
    }
    return bytes;
  }

  /// When one rank has everything, its receivers would be idle while it pushed. So they pull, but for the
  /// first half of a long broadcast between two ranks.
  [[gnu::noinline]] void bind_from_root() {
    const Schedule& schedule = *schedule_;
    const bool in_halves = schedule.form == Form::broadcast && schedule.all_rounds[0].most_peers == 1 &&
                           schedule.shape.product() * schedule.buffers[input_buffer].type.bytes >= 16 << 10;
    for (const Send& send : schedule.all_sends)
      if (in_halves) add_copy(me(), send.from, send.peer, send.into, 0);
    for (const Receive& receive : schedule.all_receives) {
      const Source& source = schedule.sources(receive)[0];
      add_copy(source.peer, source.from, me(), receive.into, in_halves && source.peer != me() ? 1 : -1);
    }
  }
  /// Half `part` of a transfer, or with -1 all of it.
  [[gnu::noinline]] void add_copy(int sender, const Region& from, int receiver, const Region& into,
                                  int part) {
    Box source = schedule_->box(from);
    Box target = schedule_->box(into);
    if (part >= 0) {
      source = source.slice(part, 2);
      target = target.slice(part, 2);
    }
    jobs_.add(job_of(source, schedule_->type_of(from).bytes, Combine::copy),
              operand_in(*schedule_, from, source, *arguments_[sender]),
              operand_in(*schedule_, into, target, *arguments_[receiver]));
  }

  /// Whether only the receiver can carry out a transfer that the schedule marks as `pulled`, or does not.
  bool must_pull(bool pulled) const { return access_ == inputs_only || (pulled && access_ != outputs_only); }

  /// Ranks that push into the same rows fight over cache lines: over those that they share, and, while the
  /// output stays in cache, over those that their prefetchers run on into. Both ranks work this out alike.
  [[gnu::noinline]] static bool is_pulled(const Job& loops, const Operand& from, const Operand& into) {
    const Index written = dense_bytes(loops, into);
    if (loops.combine != Combine::copy || written >= 4096 || written > dense_bytes(loops, from)) return false;
    const Index bytes = loops.elements() * loops.width;
    return (written < 1024 && written % 64 != 0) || (bytes >= (32 << 10) && bytes < (4 << 20));
  }

  void bind_round(int round) {
    const Schedule& schedule = *schedule_;
    const bool relayed =
        round + 1 < schedule.rounds() && schedule.all_rounds[round + 1].dependence == Dependence::relays;
    std::span<const Send> relays = relayed ? schedule.sends(round + 1) : std::span<const Send>{};
    std::span<const Send> sends = schedule.sends(round);
    int index = -1;
    for (const Receive& receive : schedule.receives(round)) {
      ++index;
      const std::span<const Source> sources = schedule.sources(receive);
      const Job loops =
          job_between(box_in(schedule, receive.into, *arguments_[me()]),
                      schedule.type_of(sources.empty() ? receive.into : sources[0].from),
                      schedule.type_of(receive.into), receive.combine, &schedule.all_rounds[round]);
      const bool stores =
          !schedule.only_relays_scratch || schedule.buffers[receive.into.buffer].role != BufferRole::scratch;
      const Operand into = stores ? operand(me(), receive.into) : Operand{};
      const bool plain_copy = receive.combine == Combine::copy && !must_pull(receive.pulled);
      const bool own_copy = plain_copy && sources[0].peer == me();
      if (plain_copy && !own_copy &&
          (access_ != all_buffers || !is_pulled(loops, operand(sources[0].peer, sources[0].from), into)))
        continue;
      while (own_copy && !sends.empty() && sends[0].from.first_run < sources[0].from.first_run) push(sends);

      jobs_.open(loops);
      for (const Source& source : sources) jobs_.add_source(operand(source.peer, source.from));
      if (stores) jobs_.add_target(into);
      if (own_copy) add_pushes(loops, sources[0].from, sends);
      for (; !relays.empty() && relays[0].relayed == index; relays = relays.subspan(1))
        jobs_.add_target(operand(relays[0].peer, relays[0].into));
      jobs_.close();
    }
    while (!sends.empty()) push(sends);
  }

  /// Takes the leading sends that read the same region.
  [[gnu::noinline]] void push(std::span<const Send>& sends) {
    if (must_pull(sends[0].pulled)) {
      sends = sends.subspan(1);
      return;
    }
    const Region from = sends[0].from;
    const Job loops = job_between(box_in(*schedule_, from, *arguments_[me()]), schedule_->type_of(from),
                                  schedule_->type_of(sends[0].into));
    jobs_.open(loops);
    jobs_.add_source(operand(me(), from));
    add_pushes(loops, from, sends);
    jobs_.close();
  }

  [[gnu::noinline]] void add_pushes(const Job& loops, const Region& from, std::span<const Send>& sends) {
    const Operand source = operand(me(), from);
    for (; !sends.empty() && !must_pull(sends[0].pulled) && sends[0].from == from; sends = sends.subspan(1)) {
      const Operand into = operand(sends[0].peer, sends[0].into);
      if (access_ != all_buffers || !is_pulled(loops, source, into)) jobs_.add_target(into);
    }
  }

  const Schedule* schedule_ = nullptr;
  const Arguments* const* arguments_ = nullptr;
  PeerAccess access_ = all_buffers;
  JobList jobs_;
  List<Part> parts_;
  Index written_bytes_ = 0;
};

}  // namespace shardwright::detail
