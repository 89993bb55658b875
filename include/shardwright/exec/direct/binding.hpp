// SPDX-License-Identifier: MIT
// Turns a schedule into this rank's share of the work, once every rank's buffers are known.
#pragma once

#include "shardwright/comm/concepts.hpp"

namespace shardwright::detail {

/// Which buffers of its peers a rank can address. Short of all, the schedule must have one round and no
/// scratch; with outputs alone, ranks must only copy what they receive.
enum class Reachable { all, outputs, inputs };

/// Each transfer is carried out once, by one of its two ranks. A sender pushes copies, since it can then read
/// once for all who want the same. A receiver pulls what it reduces, and stores the result straight to the
/// ranks that the next round would pass it on to; so those two rounds are one phase.
class DirectBinding {
 public:
  void load(const Schedule& schedule, Index width) {
    schedule_ = &schedule;
    width_ = width;
    Arena* arena = schedule.runs.arena();
    const Index transfers = Index{schedule.all_sends.size()} + schedule.all_receives.size();
    jobs_ = JobList(transfers, 2 * transfers + schedule.all_sources.size(), arena);
    phase_ends_ = List<int>(arena);
    for (const Round& round : schedule.all_rounds)
      if (!round.relays) phase_ends_.push_back(0);
  }
  void unload() { *this = {}; }

  int phases() const { return phase_ends_.size(); }
  Batch batch(int phase) { return jobs_.batch(phase == 0 ? 0 : phase_ends_[phase - 1], phase_ends_[phase]); }

  /// `arguments[r]` are rank r's. A local schedule reads only its own.
  [[gnu::noinline]] void bind(const Arguments* const* arguments, Reachable reachable = Reachable::all) {
    arguments_ = arguments;
    reachable_ = reachable;
    jobs_.clear();
    int phase = 0;
    for (int round = 0; round < schedule_->rounds(); ++round) {
      if (schedule_->all_rounds[round].relays) continue;
      if (schedule_->all_rounds[round].native.kind != NativeKind::barrier)
        bind_round(round);  // the handshake is one
      phase_ends_[phase++] = jobs_.size();
    }
  }

 private:
  int me() const { return schedule_->rank; }
  Operand operand(int rank, const Region& region) const {
    return operand_in(*schedule_, region, *arguments_[rank], width_);
  }
  Job job(const Region& own, Combine combine, int divisor = 1) const {
    return job_of(box_in(*schedule_, own, *arguments_[me()]), combine, divisor);
  }

  Index dense_bytes(const Job& loops, const Operand& operand) const {
    Index bytes = width_;
    for (int loop = 0; loop < loops.depth; ++loop) {
      if (operand.stride[loop] != bytes || loops.extent[loop] <= 1) continue;
      bytes *= loops.extent[loop];
      loop = -1;
    }
    return bytes;
  }

  /// Whether only the receiver can carry out a transfer that the schedule marks as `pulled`, or does not.
  bool must_pull(bool pulled) const {
    return reachable_ == Reachable::all ? pulled : reachable_ == Reachable::inputs;
  }

  /// Ranks that push into the same rows fight over cache lines: over those that they share, and, while the
  /// output stays in cache, over those that their prefetchers run on into. Both ranks work this out alike.
  bool is_pulled(const Job& loops, const Operand& from, const Operand& into) const {
    const Index written = dense_bytes(loops, into);
    if (written >= 4096 || written >= dense_bytes(loops, from)) return false;
    const Index bytes = loops.elements() * width_;
    return (written < 256 && written % 64 != 0) || (bytes >= (32 << 10) && bytes < (4 << 20));
  }

  void bind_round(int round) {
    const bool relayed = round + 1 < schedule_->rounds() && schedule_->all_rounds[round + 1].relays;
    std::span<const Send> relays = relayed ? schedule_->sends(round + 1) : std::span<const Send>{};
    std::span<const Send> sends = schedule_->sends(round);
    int index = schedule_->first_receive(round) - 1;
    for (const Receive& receive : schedule_->receives(round)) {
      ++index;
      const std::span<const Source> sources = schedule_->sources(receive);
      const Job loops = job(receive.into, receive.combine, schedule_->all_rounds[round].divisor);
      const bool stores = receive.into.buffer < first_scratch_buffer || !schedule_->only_relays_scratch;
      const Operand into = stores ? operand(me(), receive.into) : Operand{};
      const bool plain_copy = receive.combine == Combine::copy && !must_pull(receive.pulled);
      const bool own_copy = plain_copy && sources[0].peer == me();
      if (plain_copy && !own_copy &&
          (reachable_ != Reachable::all ||
           !is_pulled(loops, operand(sources[0].peer, sources[0].from), into)))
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
  void push(std::span<const Send>& sends) {
    if (must_pull(sends[0].pulled)) {
      sends = sends.subspan(1);
      return;
    }
    const Region from = sends[0].from;
    const Job loops = job(from, Combine::copy);
    jobs_.open(loops);
    jobs_.add_source(operand(me(), from));
    add_pushes(loops, from, sends);
    jobs_.close();
  }

  void add_pushes(const Job& loops, const Region& from, std::span<const Send>& sends) {
    const Operand source = operand(me(), from);
    for (; !sends.empty() && !must_pull(sends[0].pulled) && sends[0].from == from; sends = sends.subspan(1)) {
      const Operand into = operand(sends[0].peer, sends[0].into);
      if (reachable_ != Reachable::all || !is_pulled(loops, source, into)) jobs_.add_target(into);
    }
  }

  const Schedule* schedule_ = nullptr;
  const Arguments* const* arguments_ = nullptr;
  Index width_ = 1;
  Reachable reachable_ = Reachable::all;
  JobList jobs_;
  List<int> phase_ends_;
};

}  // namespace shardwright::detail
