// SPDX-License-Identifier: MIT
// What ranks that share memory show one another of a call, and what each checks of a peer's.
#pragma once

#include "shardwright/comm/request.hpp"
#include "shardwright/exec/direct/overlap.hpp"

namespace shardwright::detail {

/// What a rank shows its peers. Its version is unique on that rank and changes whenever the rest does, so a
/// call that is repeated on the same buffers needs no new comparison and no new binding.
struct PostedCall {
  const Signature* signature = nullptr;
  Arguments arguments;
  std::uint64_t version = 0;
  bool is_eager = false;  ///< a copy of the input comes with it
};

/// A rank may touch its peers' memory only while it has one.
class Busy : Pinned {
 public:
  explicit Busy(const auto& transport) : flag_(transport.busy()) {
    flag_.store(true);  // before the check, so that a rank that fails the group after it sees it, and waits
    transport.check();
  }
  ~Busy() { flag_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool>& flag_;
};

/// `first` and `second` are ranks of the transport.
template <class Transport>
[[gnu::cold, gnu::noinline]] void refuse_overlap(const Transport& transport, const Signature& called,
                                                 int first, int second) {
  transport.fail(Failure::usage, text({to_text(called), ": the buffers of rank ", transport.member(first),
                                       " and rank ", transport.member(second),
                                       " overlap. Give every rank an output and a workspace of its own."}));
}

/// Fails the group unless the two ranks make the same call, on memory of their own.
template <class Transport>
[[gnu::noinline]] void check_agreement(const Transport& transport, const Schedule& schedule,
                                       const PostedCall& own, int peer, const PostedCall& theirs) {
  if (peer == transport.rank()) return;
  const int me = transport.member(transport.rank());
  const int other = transport.member(peer);
  if (theirs.signature != own.signature && *theirs.signature != *own.signature)
    transport.fail(Failure::mismatch, mismatch_text(me, *own.signature, other, *theirs.signature));
  if (theirs.is_eager != own.is_eager)
    transport.fail(
        Failure::mismatch,
        text({"ranks disagree on Options: in ", to_text(*own.signature), ", rank ", own.is_eager ? me : other,
              " has eager true, but rank ", own.is_eager ? other : me, " has false."}));
  if constexpr (Transport::one_address_space)
    if (workspaces_overlap(own.arguments, theirs.arguments) ||
        buffers_overlap(schedule, own.arguments, theirs.arguments))
      refuse_overlap(transport, *own.signature, transport.rank(), peer);
}

}  // namespace shardwright::detail
