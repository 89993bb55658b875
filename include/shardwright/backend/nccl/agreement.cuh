// SPDX-License-Identifier: MIT
// The checked mode: before a call, every rank sends every other a header that says what it is about to do.
#pragma once

#include "shardwright/backend/nccl/connection.cuh"

#include "shardwright/exec/staged/executor.hpp"

namespace shardwright::detail::nccl {

struct Header {
  std::uint64_t call = 0;  ///< 0 until it has arrived
  CallHeader details;
};

class Agreement {
 public:
  /// A communicator's headers: those that go out, and then those that come in.
  static std::size_t bytes_for(int ranks) { return 2 * static_cast<std::size_t>(ranks) * sizeof(Header); }

  Agreement(Connection& connection, const Communicator& group, cudaStream_t stream, Timeout timeout)
      : connection_(connection),
        group_(group),
        stream_(stream),
        timeout_(timeout),
        headers_(2 * static_cast<std::size_t>(group.size())) {}

  /// `exchange(sends, receives)` enqueues messages on the stream.
  template <class Exchange>
  void compare(const Signature& signature, const Staging& staging, std::span<const Traffic> traffic,
               const Exchange& exchange) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < group_.size(); ++peer) {
      sent(peer) = {group_.calls, {traffic[static_cast<std::size_t>(peer)], staging, signature}};
      if (peer == group_.rank) continue;
      sends.push_back({peer, group_.headers + peer * sizeof(Header), sizeof(Header)});
      receives.push_back({peer, group_.headers + (group_.size() + peer) * sizeof(Header), sizeof(Header)});
    }
    connection_.ensure(
        connection_.await_stream(stream_, timeout_));  // the last call's headers may still be on their way
    connection_.ensure(copy(group_.headers, headers_.data(), cudaMemcpyHostToDevice));
    exchange(sends, receives);
    const bool arrived = connection_.await(
        [&] { return cudaStreamQuery(stream_); }, timeout_,
        [&] { return text({to_text(signature), " waited for its peers and did not hear from all"}); });
    const bool read = (arrived || connection_.has_timed_out()) &&
                      copy(headers_.data(), group_.headers, cudaMemcpyDeviceToHost);
    for (int peer = 0; read && peer < group_.size(); ++peer) {
      if (peer == group_.rank) continue;
      if (arrived) connection_.ensure(matches(peer));
      if (received(peer).call == 0)
        connection_.add_to_cause(text({" Nothing came from rank ", group_.member(peer), "."}));
    }
    connection_.ensure(arrived && read);
  }

 private:
  Header& sent(int peer) { return headers_[static_cast<std::size_t>(peer)]; }
  Header& received(int peer) { return headers_[static_cast<std::size_t>(group_.size() + peer)]; }

  bool copy(void* to, const void* from, cudaMemcpyKind kind) {
    return connection_.succeeds(
               cudaMemcpyAsync(to, from, bytes_for(group_.size()), kind, connection_.side_stream()),
               "cudaMemcpyAsync") &&
           connection_.succeeds(cudaStreamSynchronize(connection_.side_stream()), "cudaStreamSynchronize");
  }

  bool matches(int peer) {
    const std::string words = disagreement(group_.member(group_.rank), sent(peer).call, sent(peer).details,
                                           group_.member(peer), received(peer).call, received(peer).details);
    return words.empty() || connection_.disagree(words);
  }

  Connection& connection_;
  const Communicator& group_;
  cudaStream_t stream_;
  Timeout timeout_;
  std::vector<Header> headers_;
};

}  // namespace shardwright::detail::nccl
