// SPDX-License-Identifier: MIT
// Sends and receives as PyTorch has them. They need tags and receives from any sender, which the library's
// own lack, so they go straight over the channel.
#include "calls.hpp"

namespace shardwright::python {
namespace {

class Message : public Request::State, detail::RequestState {
 public:
  Message(Connection& connection, bool incoming, int peer, int tag, std::byte* data, Index bytes, Limit limit)
      : channel_(connection.channel()),
        name_(!incoming  ? "send with tag %"
              : peer < 0 ? "recv from any rank with tag %"
                         : "recv with tag %",
              tag),
        ranks_(peer < 0 ? connection.everyone : connection.everyone.pair(peer, channel_.rank())),
        transfer_{peer, incoming},
        tag_(~tag),  // the back end's are positive
        data_(data),
        bytes_(bytes) {
    signature = &name_;
    timeout = limit.value_or(channel_.timeout);
    advance = [](RequestState& own) { return static_cast<Message&>(own).poll(); };
    requests_ = &connection.requests;
    requests_->add(*this, ranks_);
    if (peer >= 0) channel_.begin(transfer_, data_, bytes_, tag_);
    poll();
  }

  bool test(Connection& connection) override {
    if (!active) return true;
    connection.check();
    return connection.test(*this, seen_);
  }
  int sender() const override { return transfer_.peer; }

 private:
  bool poll() {
    if (transfer_.peer < 0 && !find_sender()) return false;
    const bool is_done = channel_.is_done(transfer_);
    phase = static_cast<int>(channel_.rings.slots_moved(transfer_.peer));
    if (!ranks_.unless_waiting(is_done, ranks_.is_pair ? 0 : transfer_.peer, ranks_.is_pair)) return false;
    requests_->remove(*this);
    return true;
  }

  /// If there is none yet, it awaits the first rank that could still send.
  bool find_sender() {
    int awaited_rank = -1;
    for (int peer = 0; peer < channel_.size(); ++peer) {
      if (peer == channel_.rank()) continue;
      if (awaited_rank < 0 && !channel_.has_left(peer)) awaited_rank = peer;
      if (!channel_.has_message(peer, tag_)) continue;
      transfer_.peer = peer;
      channel_.begin(transfer_, data_, bytes_, tag_);
      return true;
    }
    const bool all_have_left = awaited_rank < 0;
    return ranks_.unless_waiting(false, all_have_left ? (channel_.rank() == 0 ? 1 : 0) : awaited_rank,
                                 all_have_left);
  }

  Channel& channel_;
  detail::RequestList* requests_;
  detail::Signature name_;
  detail::Communicator ranks_;  // the peer and this rank, or all if any may send
  Channel::Transfer transfer_;
  int tag_;
  std::byte* data_;
  Index bytes_;
  detail::processes::Watch seen_;
};

}  // namespace

Started start_message(const Device& mesh, bool incoming, int peer, int tag, std::byte* data, Index bytes,
                      Limit limit) {
  const char* const name = incoming ? "recv" : "send";
  if (peer < (incoming && mesh.size() > 1 ? -1 : 0) || peer >= mesh.size() || peer == mesh.rank())
    detail::fail<UsageError>({name, ", rank ", mesh.rank(), " of ", mesh.size(), ": the peer is ", peer,
                              ", but must be another rank of the group."});
  if (tag < 0) detail::fail<UsageError>({name, ": the tag is ", tag, ", but must be 0 or more."});
  mesh.check();
  return std::make_unique<Message>(*mesh.backend().connection(), incoming, peer, tag, data, bytes, limit);
}

}  // namespace shardwright::python
