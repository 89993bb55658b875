// SPDX-License-Identifier: MIT
// The direct executor: ranks address one another's buffers, so an element is copied or reduced once.
//
// A call is a handshake and then its phases. Each rank posts its call; when all have, each checks that they
// agree, does its share of phase 0, and signals. The call is complete when all have done the last phase: from
// then on no peer touches the rank's buffers or its PostedCall.
#pragma once

#include "shardwright/exec/direct/binding.hpp"
#include "shardwright/exec/direct/posted_call.hpp"

namespace shardwright::detail {

template <class T>
concept PeerMemory = requires(T transport, RequestState request, const PostedCall call, int rank, Batch batch,
                              typename T::Stream stream) {
  { transport.member(rank) } -> std::same_as<int>;  // its number in the whole mesh, for messages
  { T::one_address_space } -> std::convertible_to<bool>;
  transport.template launch<Arithmetic<char>>(batch, stream);

  { transport.new_version() } -> std::same_as<std::uint64_t>;
  transport.post(request, call);  // gives the call its number, and shows it
  { transport.call_of(rank, request) } -> std::same_as<const PostedCall&>;
  { transport.version_of(rank, request) } -> std::same_as<std::uint64_t>;
  { transport.peer_access() } -> std::same_as<PeerAccess>;   // it changes only along with a version
  { transport.busy() } -> std::same_as<std::atomic<bool>&>;  // set while the rank may touch a peer's memory

  // Tells of `request.phase`, after the work on the stream.
  transport.signal(request, stream);
  // Whether work that is given to the stream from now on follows that phase on every rank. It does not wait.
  { transport.await(request, stream) } -> std::same_as<bool>;
  transport.complete(request);
  // A caller that does not poll by itself needs `wait(request, poll)` too, which raises by the deadline.
  // Fails the group, waits out copies in progress, and raises.
  transport.fail(Failure::mismatch, std::string());
};

template <class Transport>
class DirectExecution : RequestState, Pinned {
  using Stream = typename Transport::Stream;

 public:
  [[gnu::cold]] DirectExecution(Transport transport, const Options& options)
      : transport_(std::move(transport)) {
    static_assert(PeerMemory<Transport>);
    timeout = options.timeout;
    peers_.grow_to(transport_.size());
    versions_.grow_to(transport_.size());
    if constexpr (Transport::one_address_space) overlaps_.reserve(transport_.size());
  }

  const Transport& transport() const { return transport_; }
  RequestState& request() { return *this; }

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    binding_.load(schedule);
    if (!schedule.row_transfers.empty()) by_rank_.reserve(peers_.size());
  }
  void unload() { binding_.unload(); }
  void set_timeout(std::chrono::milliseconds limit) { timeout = limit; }
  Index workspace_bytes(Index = 0) const { return binding_.workspace_bytes(); }
  unsigned sufficient_access() const { return binding_.sufficient_access(); }

  template <class A>
  void start(const Signature& called, const Arguments& arguments, Stream stream) {
    advance = [](RequestState& request) { return static_cast<DirectExecution&>(request).template poll<A>(); };
    begin(called, arguments, stream);
    if (schedule_->local) run_until<A>(binding_.phases());
  }

  template <class A>
  void wait() {
    if (active) transport_.wait(*this, [this] { return poll<A>(); });
  }

  template <class A>
  void drop(bool unwinding) noexcept {
    if (active) transport_.drop(*this, unwinding);
  }

  /// Does what can be done without waiting; true once the started call is complete.
  template <class A>
  [[gnu::noinline]] bool poll() {
    while (transport_.await(*this, stream_)) {
      if (phase == binding_.phases()) {
        transport_.complete(*this);
        return true;
      }
      run_phase<A>();
      ++phase;
      transport_.signal(*this, stream_);
    }
    return false;
  }

 private:
  [[gnu::noinline]] void begin(const Signature& called, const Arguments& arguments, Stream stream) {
    transport_.check();
    stream_ = stream;
    next_part_ = 0;
    const bool changed = arguments.version != own_.arguments.version;
    if (changed) {
      own_ = {signature = &called, arguments, transport_.new_version()};
      own_.arguments.workspace_bytes = workspace_bytes();
    }
    if (!schedule_->local) return transport_.post(*this, own_);
    transport_.skip_call();
    peers_[transport_.rank()] = &own_.arguments;
    if (changed) binding_.bind(peers_.begin());
  }

  template <class A>
  void run_phase() {
    const Busy busy(transport_);
    if (phase == 0 && !is_bound()) agree_and_bind();
    run_until<A>(phase + 1);
  }

  template <class A>
  [[gnu::noinline]] void run_until(int end_phase) {
    for (; next_part_ < binding_.parts().size() && binding_.parts()[next_part_].phase < end_phase;
         ++next_part_) {
      const Round& round = schedule_->all_rounds[binding_.parts()[next_part_].round];
      if constexpr (A::has_row_transfers) {
        if (round.fused >= 0) {
          const int buffer = remote_side(schedule_->row_transfers[round.fused]).buffer;
          by_rank_.clear();
          for (const Arguments* peer : peers_) by_rank_.push_back(rows_in(*schedule_, buffer, *peer));
          run_row_transfer<A>(*schedule_, round.fused, own_.arguments, by_rank_.begin(),
                              [&](const auto& task) { transport_.perform(task, stream_); });
          continue;
        }
      }
      A::with_kernel(round.kernel, [&]<class Kernel>(Kernel) {
        transport_.template launch<Kernel>(binding_.batch(next_part_), stream_);
      });
    }
  }

  bool is_bound() const {
    for (int peer = 0; peer < transport_.size(); ++peer)
      if (versions_[peer] != transport_.version_of(peer, *this)) return false;
    return true;
  }

  [[gnu::noinline]] void agree_and_bind() {
    for (int peer = 0; peer < transport_.size(); ++peer) {
      const PostedCall& theirs = transport_.call_of(peer, *this);
      check_agreement(transport_, *schedule_, own_, peer, theirs);
      peers_[peer] = &theirs.arguments;
      versions_[peer] = theirs.version;
    }
    if constexpr (Transport::one_address_space)
      if (const auto [first, second] = overlaps_.find(*schedule_, peers_); first >= 0)
        refuse_overlap(transport_, *signature, first, second);
    if (own_.arguments.ranges != nullptr && own_.arguments.rows == nullptr) check_row_counts();
    binding_.bind(peers_.begin(), transport_.peer_access());
  }

  void check_row_counts() const {
    const int me = transport_.rank();
    const auto compare = [&](int sender, const Region& from, int receiver, const Region& into) {
      const Index sent = peers_[sender]->ranges[from.range].count;
      const Index expected = peers_[receiver]->ranges[into.range].count;
      if (sent != expected)
        transport_.fail(Failure::mismatch,
                        count_mismatch_text(transport_.member(sender), sent, transport_.member(receiver),
                                            expected, "rows"));
    };
    for (const Send& send : schedule_->all_sends) compare(me, send.from, send.peer, send.into);
    for (const Receive& receive : schedule_->all_receives)
      for (const Source& source : schedule_->sources(receive))
        compare(source.peer, source.from, me, receive.into);
  }

  Transport transport_;
  Stream stream_ = {};
  const Schedule* schedule_ = nullptr;
  DirectBinding binding_;
  int next_part_ = 0;
  List<const Arguments*> peers_;
  List<std::uint64_t> versions_;  // of the calls that the binding was made for
  List<RowArray> by_rank_;
  OverlapSearch overlaps_;
  PostedCall own_;
};

}  // namespace shardwright::detail
