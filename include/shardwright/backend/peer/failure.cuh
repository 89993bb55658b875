// SPDX-License-Identifier: MIT
// The kernels with which a host tells its node that it stops, and learns why another rank has; and the words
// for that.
#pragma once

#include "shardwright/backend/peer/members.cuh"
#include "shardwright/comm/deadline.hpp"
#include "shardwright/comm/failure.hpp"
#include "shardwright/comm/signature.hpp"
#include "shardwright/kernels/cuda/launch.cuh"

namespace shardwright::detail::peer {

using cuda::FailureCode, cuda::Report;

/// Gives up with a code, or else tells some peers that this rank no longer maps their heaps.
struct Announce {
  unsigned code = 0;
  unsigned unmapped = 0;
};

template <std::same_as<Announce> Task>
__global__ void __launch_bounds__(most_node_ranks)
    announce_kernel(const __grid_constant__ Task task, Fault*, const __grid_constant__ cuda::Handshake call) {
  if (task.code != 0 && threadIdx.x == 0) cuda::give_up(call, task.code, {}, {});
  if ((task.unmapped >> threadIdx.x & 1) != 0)
    cuda::add_to(&cuda::inbox_at(call, static_cast<int>(threadIdx.x))->flag, cuda::Inbox::unmapped);
}

/// Waits, by the handshake's timeout, until the flag of each of the `peers` has any of the `bits`.
struct Listen {
  unsigned peers;
  std::uint64_t bits;
  unsigned* heard;  ///< gets those whose flag has
  Report* reports;  ///< if it is not null, gets theirs
};

template <std::same_as<Listen> Task>
__global__ void __launch_bounds__(most_node_ranks)
    listen_kernel(const __grid_constant__ Task task, Fault*, const __grid_constant__ cuda::Handshake call) {
  const unsigned peer = threadIdx.x;
  bool is_heard = false;
  for (const Index began = cuda::now_ns();
       (task.peers >> peer & 1) != 0 && !is_heard && cuda::now_ns() - began < call.timeout_ns;)
    is_heard = (cuda::acquire(&call.own->inboxes[peer].flag) & task.bits) != 0;
  if (is_heard && task.reports != nullptr) {
    const auto* const words = reinterpret_cast<const Index*>(&cuda::load_at(&call.own->peers[peer])->report);
#pragma unroll 1
    for (unsigned word = 0; word < sizeof(Report) / sizeof(Index); ++word)
      cuda::store_at(reinterpret_cast<Index*>(task.reports + peer) + word, cuda::load_at(words + word));
  }
  const unsigned heard = __ballot_sync(~0U, is_heard);
  if (peer == 0) cuda::store_at(task.heard, heard);
}

/// What a signature, and the ranks of its group in their order, become in Terms.
inline std::uint64_t hash_of(const Signature& signature, std::uint64_t group_digest) {
  return digest_of_number(static_cast<Index>(group_digest), signature.hash());
}

/// How a signature lies among HostMemory::signatures and in a Report.
struct QuotedCall {
  Signature signature;
  std::uint64_t group_digest = 0;

  /// It stands for any call if the report is missing, or its host had reused the place.
  static QuotedCall of(const Report* report) {
    static_assert(sizeof(QuotedCall) <= sizeof(Report::signature));
    QuotedCall quoted;
    if (report != nullptr) std::memcpy(static_cast<void*>(&quoted), report->signature, sizeof(quoted));
    return report != nullptr && hash_of(quoted.signature, quoted.group_digest) == report->own.hash
               ? quoted
               : QuotedCall{"a collective"};
  }
};

[[gnu::cold]] inline std::string disagreement_text(int rank, const Report& report, int peer,
                                                   const Report* theirs) {
  const QuotedCall own = QuotedCall::of(&report);
  const QuotedCall other = QuotedCall::of(theirs);
  if (report.theirs.skips > report.own.skips) return skipped_text(rank, to_text(own.signature), peer);
  if (report.theirs.skips < report.own.skips) return skipped_text(peer, to_text(other.signature), rank);
  if (report.theirs.hash == report.own.hash)
    return report.theirs.sent != report.own.expected
               ? count_mismatch_text(peer, report.theirs.sent, rank, report.own.expected, "rows")
               : count_mismatch_text(rank, report.own.sent, peer, report.theirs.expected, "rows");
  if (own.signature != other.signature) return mismatch_text(rank, own.signature, peer, other.signature);
  return text({"ranks disagree: rank ", rank, " and rank ", peer, " call ", to_text(own.signature),
               " on different sub-meshes.", same_calls});
}

/// The reports are those of the code's reporter and culprit, or null.
[[gnu::cold]] inline Cause cause_of(FailureCode code, const Members& node, const Report* report,
                                    const Report* theirs) {
  const int rank = node[static_cast<int>(code.reporter())].rank;
  const int peer = node[static_cast<int>(code.culprit())].rank;
  if (code.kind() == FailureCode::mismatch)
    return {Failure::mismatch, report != nullptr ? disagreement_text(rank, *report, peer, theirs)
                                                 : text({"ranks disagree: rank ", rank, " and rank ", peer,
                                                         " make different calls.", same_calls})};
  const std::string waits =
      text({to_text(QuotedCall::of(report).signature), ": rank ", rank, " waits for rank ", peer});
  if (code.kind() == FailureCode::left) return {Failure::peer, waits + ", which has left." + same_calls};
  if (code.kind() == FailureCode::failed) return {Failure::peer, waits + ", which has failed or thrown."};
  const std::chrono::nanoseconds waited(report == nullptr ? 0 : report->timeout_ns);
  return {Failure::timeout,
          timeout_text(waits + ", which has not come", std::chrono::duration_cast<Timeout>(waited))};
}

}  // namespace shardwright::detail::peer
