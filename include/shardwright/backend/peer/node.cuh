// SPDX-License-Identifier: MIT
// One rank's ties to the ranks of its node: how they are made, how a call uses them, and how they end.
#pragma once

#include <optional>

#include "shardwright/backend/peer/failure.cuh"
#include "shardwright/backend/peer/regions.cuh"
#include "shardwright/backend/peer/storage.cuh"

namespace shardwright::detail::peer {

struct NodeSizes {
  Index heap_bytes;
  Index staging_bytes;
  const char* heap_setting;  ///< for messages
};

class Node : Pinned {
 public:
  const Members members;
  Regions regions;
  std::span<std::byte> staging;  ///< for the one call that runs at a time
  std::span<std::byte> heap;

  /// Collective over `whole`. Its own kernels run on `side`. See ControlBlock for `holds`.
  template <class AllGather>
  Node(Members&& found, const Communicator& whole, const NodeSizes& sizes, const cuda::Processor& side,
       Timeout timeout, bool holds, const AllGather& all_gather)
      : members(std::move(found)), side_(side), timeout_(timeout) {
    const Index staging_bytes = round_up(lesser(sizes.staging_bytes, most_bytes), 256);
    const Index heap_bytes = round_up(lesser(sizes.heap_bytes, most_bytes), 256);
    const Index bytes = Regions::table_bytes + staging_bytes + heap_bytes;
    storage_ = Storage::make(device(), bytes, side.stream, timeout);
    const auto refuse = [&](int rank, cudaError_t status) {
      raise(BackendError(
          text({"make_mesh: rank ", rank, " could not make or share its memory: ", cudaGetErrorString(status),
                ". Each rank takes ", sizes.heap_setting, " and Options::staging_bytes of its GPU."}),
          status));
    };
    controls_ = {members,    whole, storage_->control, sizeof(cuda::ControlBlock), storage_->status,
                 all_gather, refuse};
    for (int peer = 0; peer < members.size(); ++peer) {
      if (members.shares_process(peer)) storages_.push_back(Storage::with_control(controls_.theirs[peer]));
      if (!members.shares_process(peer)) other_processes_ |= 1U << peer;
    }
    storage_->keeps_control = storage_->keeps_heap = other_processes_ != 0;
    regions.table = storage_->heap;
    staging = {regions.table + Regions::table_bytes, static_cast<std::size_t>(staging_bytes)};
    heap = {staging.data() + staging_bytes, static_cast<std::size_t>(heap_bytes)};
    fill_control_block(holds);
    regions.add(storage_->heap, bytes,
                {members, whole, storage_->heap, bytes, cudaSuccess, all_gather, refuse}, side.stream);
  }

  /// The heap may be freed once no other process maps it. The last word of that comes through the control
  /// blocks, so nothing could say the same of those, and they stay. @pre The rank's calls have ended.
  ~Node() {
    stop(FailureCode::left);
    if (other_processes_ == 0) return;
    const cuda::OnDevice current(device());
    const cuda::RelaxedCapture relaxed;
    regions.clear();
    run<announce_kernel<Announce>>(Announce{0, other_processes_}, {});
    storage_->keeps_heap = listen(other_processes_, cuda::Inbox::unmapped,
                                  timeout_ < cuda::grace ? timeout_ : cuda::grace) != other_processes_;
    controls_ = {};
  }

  Fault* fault() const { return &storage_->host->fault; }

  /// What all calls of a group have in common. @pre The node has all its members.
  cuda::Handshake handshake_for(const Communicator& group) const {
    cuda::Handshake call = own_handshake({});
    for (const int member : group.members)
      call.members[call.size++] = static_cast<std::uint8_t>(members.number_of(member));
    return call;
  }
  static Index nanoseconds(Timeout timeout) { return saturated_product(timeout.count(), 1'000'000); }

  /// Where a kernel finds the call that has this hash. It looks at `place` first, and updates that.
  Index quote(const Signature& signature, std::uint64_t group_digest, std::uint64_t hash, int& place) {
    if (quoted_[place] != hash) place = static_cast<int>(std::ranges::find(quoted_, hash) - quoted_.begin());
    if (place == HostMemory::kept_signatures) {
      place = std::exchange(next_place_, (next_place_ + 1) % HostMemory::kept_signatures);
      quoted_[place] = hash;
      new (storage_->host->signatures[place]) QuotedCall{signature, group_digest};
    }
    return address_of(storage_->host->signatures[place]);
  }

  bool has_failed() const { return words().failure != 0; }
  /// @pre has_failed()
  [[gnu::cold]] Cause cause() {
    const FailureCode code{words().failure};
    const unsigned wanted =
        1U << code.reporter() | (code.kind() == FailureCode::mismatch ? 1U << code.culprit() : 0);
    const unsigned heard = listen(wanted, FailureCode::mask, cuda::answer_time, storage_->host->reports);
    const auto report_of = [&](unsigned peer) {
      return (heard >> peer & 1) != 0 ? &storage_->host->reports[peer] : nullptr;
    };
    if (hurried_after_) storage_->host->reports[members.own()].timeout_ns = nanoseconds(*hurried_after_);
    return cause_of(code, members, report_of(code.reporter()), report_of(code.culprit()));
  }

  /// Makes a kernel that waits for a peer give up, and name it.
  void hurry(Timeout deadline) {
    hurried_after_ = deadline;
    words().abort = cuda::HostWords::overdue;
  }

  /// Ends this rank's kernels, and every wait for it.
  void stop(FailureCode::Kind kind) {
    if (words().abort > cuda::HostWords::overdue) return;
    const auto own = static_cast<unsigned>(members.own());
    words().abort = FailureCode::of(kind, own, own).bits;
    run<announce_kernel<Announce>>(Announce{words().abort}, {});
  }

 private:
  static constexpr Index most_bytes = Index{1} << peer_offset_bits;

  int device() const { return members[members.own()].device; }
  volatile cuda::HostWords& words() const { return storage_->host->words; }

  void fill_control_block(bool holds) {
    cuda::ControlBlock block{.host = &storage_->host->words, .ranks = members.size(), .holds = holds ? 1 : 0};
    for (int peer = 0; peer < members.size(); ++peer)
      block.peers[peer] = reinterpret_cast<cuda::ControlBlock*>(controls_.theirs[peer]);
    cuda::copy_now(side_.stream, storage_->control, &block, sizeof(block), cudaMemcpyHostToDevice);
  }

  cuda::Handshake own_handshake(Timeout timeout) const {
    return {.own = storage_->control,
            .regions = address_of(regions.table),
            .timeout_ns = nanoseconds(timeout),
            .rank = members.own()};
  }

  /// Whether the kernel ran to its end.
  template <auto Kernel>
  bool run(const auto& task, Timeout timeout) const {
    const cuda::OnDevice current(device());
    const cuda::RelaxedCapture relaxed;
    cudaError_t status = cuda::launch<Kernel>(side_, 1, most_node_ranks, task, own_handshake(timeout));
    if (status == cudaSuccess)
      cuda::poll_device(timeout + cuda::grace,
                        [&] { return (status = cudaStreamQuery(side_.stream)) != cudaErrorNotReady; });
    if (status != cudaSuccess) cudaGetLastError();
    return status == cudaSuccess;
  }
  unsigned listen(unsigned peers, std::uint64_t bits, Timeout timeout, Report* reports = nullptr) const {
    return run<listen_kernel<Listen>>(Listen{peers, bits, &storage_->host->heard, reports}, timeout)
               ? storage_->host->heard
               : 0;
  }

  cuda::Processor side_;
  Timeout timeout_;
  std::optional<Timeout> hurried_after_;
  std::shared_ptr<Storage> storage_;
  std::vector<std::shared_ptr<Storage>> storages_;
  Mapping controls_;
  unsigned other_processes_ = 0;
  std::array<std::uint64_t, HostMemory::kept_signatures> quoted_ = {};
  int next_place_ = 0;
};

}  // namespace shardwright::detail::peer
