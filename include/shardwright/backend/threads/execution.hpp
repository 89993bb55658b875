// SPDX-License-Identifier: MIT
// One call on threads: eager if it is small, and else by the direct executor.
//
// In an eager call every rank reads the slots of all others. Among many ranks, a barrier or an all-reduce
// goes along a chain instead: the first rank of each group reads its group's slots and that of the leader
// before it, and all ranks wait for the last leader. So no rank touches more lines as the mesh grows.
#pragma once

#include "shardwright/backend/threads/chain.hpp"
#include "shardwright/backend/threads/control_block.hpp"
#include "shardwright/exec/direct/executor.hpp"

namespace shardwright::detail::threads {

template <class BackendType>
class Execution : RequestState, Pinned {
  using Stream = HostBackend::Stream;

 public:
  [[gnu::cold]] Execution(const BackendType& backend, const Options& options)
      : direct_(backend, options), may_be_eager_(options.eager) {
    timeout = options.timeout;
    versions_.grow_to(backend.size());
  }

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    is_eager_ = may_be_eager_ && eager_.load(schedule, eager_bytes, backend().size());
    if (!is_eager_) return direct_.load(schedule);
    const bool chains =
        backend().size() > group_ranks && (schedule.form == Form::all_reduce || schedule.form == Form::any);
    last_leader_ = chains ? (backend().size() - 1) / group_ranks * group_ranks : -1;
  }
  void unload() {
    direct_.unload();
    eager_.unload();
  }
  void set_timeout(Timeout limit) { direct_.set_timeout(timeout = limit); }
  Index workspace_bytes(Index) const { return is_eager_ ? 0 : direct_.workspace_bytes(); }

  template <class A>
  [[gnu::noinline]] void start(const Signature& called, const Arguments& arguments, Stream stream) {
    if (!is_eager_) return direct_.template start<A>(called, arguments, stream);
    advance = [](RequestState& own) { return static_cast<Execution&>(own).template poll<A>(); };
    Slot& slot = claim_slot(called, arguments);
    eager_.pack(slot.copy(eager_.bytes()), launch<A>);
    show(slot);
  }

  template <class A>
  [[gnu::noinline]] void wait() {
    if (request().active)
      backend().wait(request(), [this] { return is_eager_ ? poll<A>() : direct_.template poll<A>(); });
  }

  template <class A>
  bool test() {
    return !request().active || backend().test(request());
  }
  template <class A>
  void order(Stream) {
    wait<A>();
  }

  template <class A>
  void drop(bool unwinding) noexcept {
    if (request().active) backend().drop(request(), unwinding);
  }

  /// Of an eager call: does what can be done without waiting; true once it is complete.
  template <class A>
  [[gnu::noinline]] bool poll() {
    if (last_leader_ >= 0 ? !follow_chain<A>() : !meet_all()) return false;
    launch<A>(eager_.batch([this](int peer) { return last_leader_ >= 0 ? totals_of(peer) : copy_of(peer); }));
    backend().complete(*this);
    return true;
  }

 protected:
  const BackendType& backend() const { return direct_.transport(); }

 private:
  template <class A>
  static void launch(const Batch& batch) {
    BackendType::template launch<A>(batch, {});
  }

  RequestState& request() { return is_eager_ ? *this : direct_.request(); }
  std::byte* copy_of(int peer) const { return backend().slot(peer, turn).copy(eager_.bytes()); }
  [[gnu::noinline]] std::byte* totals_of(int peer) const {
    return copy_of(peer) + round_up(eager_.bytes(), 16);
  }

  [[gnu::noinline]] Slot& claim_slot(const Signature& called, const Arguments& arguments) {
    backend().check();
    if (arguments.version != own_.arguments.version) renew(called, arguments);
    return backend().claim(*this);
  }
  [[gnu::noinline]] void show(Slot& slot) {
    if (slot.kept.call.version != own_.version) keep_in(slot);
    backend().show(*this, slot.kept.call);
    next_peer_ = backend().rank();
    awaited = -1;
    if (last_leader_ >= 0) backend().wake(backend().rank() / group_ranks * group_ranks);
  }

  [[gnu::noinline]] void renew(const Signature& called, const Arguments& arguments) {
    own_ = {signature = &called, arguments, backend().new_version(), true};
    eager_.bind(arguments, last_leader_);
    for (std::uint64_t& version : versions_) version = 0;
  }

  [[gnu::noinline]] void keep_in(Slot& slot) const {
    Slot::Kept& kept = slot.kept;
    kept.signature = *signature;
    if (schedule_->form != Form::any)
      for (const int buffer : {input_buffer, output_buffer})
        kept.buffers[buffer] = own_.arguments.buffers[buffer];
    kept.call = {&kept.signature, {kept.buffers}, own_.version, true};
  }

  void agree_with(int peer) {
    if (versions_[peer] != backend().version_of(peer, *this)) compare_with(peer);
  }
  [[gnu::noinline]] void compare_with(int peer) {
    const Slot& theirs = backend().slot(peer, turn);
    if (theirs.call == &theirs.kept.call) {
      check_agreement(backend(), *schedule_, own_, peer, *theirs.call);
    } else {
      const Busy busy(backend());
      check_agreement(backend(), *schedule_, own_, peer, *theirs.call);
    }
    versions_[peer] = theirs.version;
  }

  bool meet_all() {
    for (int peer = 0; peer < backend().size(); ++peer) __builtin_prefetch(copy_of(peer));
    if (!backend().await(*this, {})) return false;
    for (int peer = 0; peer < backend().size(); ++peer)
      if (peer != backend().rank()) agree_with(peer);
    return true;
  }

  template <class A>
  bool follow_chain() {
    const int me = backend().rank();
    if (me % group_ranks == 0 && next_peer_ >= 0) {
      if (!meet_group()) return false;
      if constexpr (A::reduction != Op::none) add_group<A>(me);
      pass_on();
    }
    return has_reached(last_leader_, 1);
  }

  /// Whether the leader's group, and the leader before it, are ready and agree with it.
  [[gnu::noinline]] bool meet_group() {
    const int me = backend().rank();
    for (; next_peer_ < lesser(me + group_ranks, backend().size()); agree_with(next_peer_++))
      if (!has_reached(next_peer_, 0)) return false;
    if (me > 0 && !has_reached(me - group_ranks, 1)) return false;
    if (me > 0) agree_with(me - group_ranks);
    return true;
  }

  template <class A>
  [[gnu::noinline]] void add_group(int me) const {
    RunningTotals<A> totals(totals_of(me), me > 0 ? totals_of(me - group_ranks) : nullptr,
                            schedule_->shape.product());
    for (int peer = me; peer < next_peer_; ++peer) totals.add(copy_of(peer));
    if (me == last_leader_) totals.finish(schedule_->all_rounds[0].divisor);
  }

  [[gnu::noinline]] void pass_on() {
    backend().reach(*this, 1);
    backend().rank() == last_leader_ ? backend().wake_all() : backend().wake(next_peer_);
    next_peer_ = -1;
  }

  /// If not, that is what this rank waits for.
  [[gnu::noinline]] bool has_reached(int peer, int their_phase) {
    awaited = peer;
    awaited_phase = their_phase;
    return backend().has_reached(peer, *this, their_phase);
  }

  DirectExecution<BackendType> direct_;
  const Schedule* schedule_ = nullptr;
  bool may_be_eager_;
  bool is_eager_ = false;
  int last_leader_ = -1;  // -1 without a chain
  int next_peer_ = 0;     // of a leader: the first of its group that has not agreed; -1 once it has passed on
  EagerBinding eager_;
  PostedCall own_;
  List<std::uint64_t> versions_;  // of the peers' calls that have agreed with `own_`
};

}  // namespace shardwright::detail::threads
