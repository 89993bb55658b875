// SPDX-License-Identifier: MIT
// The one collective of MPI's that wins. A plan scatters a broadcast and then gathers it, which takes a
// message between every two ranks; for a small tensor, MPI's tree is faster. It goes through memory of the
// channel's, since a collective cannot be cancelled.
#pragma once

#include "shardwright/backend/processes/communicator.hpp"

namespace shardwright::detail::processes {

template <Channel C>
class Broadcast {
 public:
  Broadcast(Communicator<C>& communicator, const Options& options)
      : communicator_(communicator),
        wanted_(options.native_collectives && communicator.broadcast != nullptr) {
    if (wanted_) jobs_ = JobList(1, 2, nullptr);
  }

  /// Whether it takes the schedule is the same on every rank.
  void load(const Schedule& schedule) {
    schedule_ = nullptr;
    if (!wanted_ || schedule.rounds() < 2) return;
    const Native& native = schedule.all_rounds[0].native;
    if (native.kind != NativeKind::broadcast) return;
    width_ = schedule.all_rounds[0].message_type.bytes;
    bytes_ = schedule.buffers[output_buffer].extents.product() * width_;
    if (native.rounds == schedule.rounds() && native.member_count == communicator_.size() && bytes_ > 0 &&
        bytes_ <= lesser(Tuning::broadcast_bytes, communicator_.piece_bytes()))
      schedule_ = &schedule;
  }
  bool takes_it() const { return schedule_ != nullptr; }
  int root() const { return native().root; }

  template <class A>
  void start(const Arguments& arguments) {
    if (communicator_.rank == root()) copy<A>(native().from, arguments);
    communicator_.connection.channel().begin_broadcast(*communicator_.broadcast,
                                                       communicator_.broadcast_buffer, bytes_, root());
  }

  /// True once the call is complete.
  template <class A>
  bool poll(const Arguments& arguments) {
    const int awaited = root() != communicator_.rank ? root() : (root() + 1) % communicator_.size();
    if (!communicator_.is_done(communicator_.broadcast, awaited) || !communicator_.all_sent()) return false;
    copy<A>(native().into, arguments);
    return true;
  }

 private:
  const Native& native() const { return schedule_->all_rounds[0].native; }

  /// Packs the input, or unpacks into the output.
  template <class A>
  void copy(const Region& region, const Arguments& arguments) {
    const Job loops = job_of(schedule_->box(region), width_, Combine::copy);
    const Operand own = operand_in(*schedule_, region, arguments);
    const Operand packed = packed_operand(loops, communicator_.broadcast_buffer, width_);
    jobs_.clear();
    region.buffer == input_buffer ? jobs_.add(loops, own, packed) : jobs_.add(loops, packed, own);
    host::Kernels<A>::run(jobs_.batch(0, 1));
  }

  Communicator<C>& communicator_;
  Index width_ = 1;
  Index bytes_ = 0;
  bool wanted_;
  const Schedule* schedule_ = nullptr;
  JobList jobs_;
};

}  // namespace shardwright::detail::processes
