// SPDX-License-Identifier: MIT
// How two ranks find that they do not make the same call. Ranks are named as the whole mesh numbers them.
#pragma once

#include "shardwright/comm/options.hpp"
#include "shardwright/comm/signature.hpp"

namespace shardwright::detail {

inline constexpr const char* same_calls = " Every rank must make the same calls in the same order.";

[[gnu::cold]] inline std::string mismatch_text(int rank, const Signature& own, int peer,
                                               const Signature& theirs) {
  const std::string call = to_text(own);
  const std::string their_call = to_text(theirs);
  return text({"ranks disagree: rank ", rank, " calls ", call, ", but rank ", peer, " calls ", their_call,
               call == their_call ? " with other shardings, or on another list, config or routing." : ".",
               same_calls});
}

[[gnu::cold]] inline std::string skipped_text(int rank, const std::string& call, int ahead) {
  return text({"ranks disagree: rank ", rank, " calls ", call, ", but rank ", ahead,
               " is a call ahead: it refused its arguments, or made a call that needs no peers.",
               same_calls});
}

[[gnu::cold]] inline std::string count_mismatch_text(int sender, Index sent, int receiver, Index expected,
                                                     const char* unit) {
  return text({"ranks disagree: rank ", sender, " sends ", sent, " ", unit, " to rank ", receiver,
               ", which expects ", expected, ". Exchange the counts first."});
}

/// The elements that a rank sends to one peer, and receives from it.
struct Traffic {
  Index sent = 0;
  Index received = 0;
};

/// The settings on which the messages of a staged call depend.
struct Staging {
  Index bytes = 0;
  bool native_collectives = true;
  bool ordered_reductions = true;

  Staging() = default;
  explicit Staging(const Options& options, bool ordered = true)
      : bytes(options.staging_bytes),
        native_collectives(options.native_collectives),
        ordered_reductions(ordered) {}

  friend bool operator==(const Staging&, const Staging&) = default;
  friend std::string to_text(const Staging& staging) {
    return text({"staging_bytes ", staging.bytes, " and native_collectives ",
                 staging.native_collectives ? "true" : "false",
                 staging.ordered_reductions ? "" : ", without ordered_reductions"});
  }
};

/// What a rank tells a peer that cannot read its memory, before either writes anything.
struct CallHeader {
  Traffic traffic;
  Staging staging;
  Signature signature;
};

/// Why two ranks cannot go on with their calls of those numbers; empty if they agree.
inline std::string disagreement(int rank, std::uint64_t call, const CallHeader& own, int peer,
                                std::uint64_t their_call, const CallHeader& theirs) {
  if (their_call > call) return skipped_text(rank, to_text(own.signature), peer);
  if (their_call < call) return skipped_text(peer, to_text(theirs.signature), rank);
  if (theirs.signature != own.signature) return mismatch_text(rank, own.signature, peer, theirs.signature);
  if (theirs.staging != own.staging)
    return text({"ranks disagree on Options: in ", to_text(own.signature), ", rank ", rank, " has ",
                 to_text(own.staging), ", but rank ", peer, " has ", to_text(theirs.staging), "."});
  if (theirs.traffic.sent != own.traffic.received)
    return count_mismatch_text(peer, theirs.traffic.sent, rank, own.traffic.received, "elements");
  if (theirs.traffic.received != own.traffic.sent)
    return count_mismatch_text(rank, own.traffic.sent, peer, theirs.traffic.received, "elements");
  return {};
}

}  // namespace shardwright::detail
