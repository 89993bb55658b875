// SPDX-License-Identifier: MIT
// The NCCL back end: a StreamChannel over NCCL, with one GPU a rank.
#pragma once

#include "shardwright/backend/cuda/backend.cuh"
#include "shardwright/backend/nccl/connection.cuh"
#include "shardwright/backend/nccl/execution.cuh"
#include "shardwright/backend/nccl/types.cuh"

namespace shardwright::detail::nccl {

class Backend : public cuda::BasicBackend<Connection, Communicator> {
 public:
  using Execution = nccl::Execution<Backend>;
  using PairExecution = GroupedExecution<Backend>;
  static constexpr bool has_collectives = true;

  /// Collective over `borrowed`.
  Backend(ncclComm_t borrowed, const shardwright::nccl::Config& config, const Options& options) {
    connection_ = std::make_shared<Connection>(config, options.timeout);
    group_ = &connection_->open(borrowed, options.staging_bytes);
    connect(setup_timeout(options.timeout));
  }

  ncclComm_t communicator() const { return group_->handle; }

  // As a Backend.

  bool uses_peer_kernels() const { return size() > 1 && connection_->is_within_node(*group_); }

  Backend subset(std::span<const int> members, const Options& options) const {
    Backend part = *this;
    part.group_ = find(members);
    if (part.group_ != nullptr) return part;
    part.group_ = &connection_->add(*group_, members, options.timeout);
    part.connect(setup_timeout(options.timeout));
    return part;
  }

  Backend pair(int sender, int receiver) const {
    Backend both = *this;
    both.group_ = &connection_->find_pair(group_->pair(sender, receiver));
    return both;
  }

  // As a StreamChannel with NativeCollectives.

  /// In the checked mode, every rank sends every other a header that says what it is about to do.
  void agree(const Signature& signature, std::span<const Traffic> traffic, const Options& options,
             Stream stream) const {
    ++group_->calls;
    if (!connection_->config.checked || size() == 1 || captures(stream)) return;
    const OnDevice current(connection_->device);
    const Staging staging = staging_of(options, connection_->config.ordered_reductions);
    List<Header> headers;
    for (const Traffic& between : traffic) headers.push_back({group_->calls, {between, staging, signature}});
    headers.grow_to(2 * size());
    const bool arrived = hear_all(headers, signature, options, stream);
    const bool read = (arrived || connection_->has_timed_out()) &&
                      copy_headers(headers.begin(), group_->headers, cudaMemcpyDeviceToHost);
    for (int peer = 0; read && peer < size(); ++peer) {
      if (peer == rank()) continue;
      const Header& theirs = headers[size() + peer];
      const std::string words = arrived ? disagreement(member(rank()), group_->calls, headers[peer].details,
                                                       member(peer), theirs.call, theirs.details)
                                        : "";
      connection_->ensure(words.empty() || connection_->record({Failure::mismatch, words}));
      if (theirs.call == 0) connection_->add_to_cause(text({" Nothing came from rank ", member(peer), "."}));
    }
    connection_->ensure(arrived && read);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, const Options& options,
                Stream stream) const {
    ncclComm_t handle = group_->is_pair ? connection_->whole().handle : group_->handle;
    const auto number = [&](int peer) { return group_->is_pair ? member(peer) : peer; };
    communicate(handle, "a group of ncclSend and ncclRecv", options, stream, [&](Stream on) {
      ncclResult_t result = ncclGroupStart();
      const auto going = [&] { return result == ncclSuccess || result == ncclInProgress; };
      for (const auto& [peer, data, bytes] : sends)
        if (going())
          result = ncclSend(data, static_cast<std::size_t>(bytes), ncclUint8, number(peer), handle, on);
      for (const auto& [peer, data, bytes] : receives)
        if (going())
          result = ncclRecv(data, static_cast<std::size_t>(bytes), ncclUint8, number(peer), handle, on);
      const ncclResult_t ended = ncclGroupEnd();  // even after an error
      return going() ? ended : result;
    });
  }

  /// Only among ranks that already have a communicator, since making one is a collective call of its own.
  template <class A>
  bool has_collective(NativeKind kind, std::span<const int> members) const {
    if (kind == NativeKind::all_reduce || kind == NativeKind::reduce_scatter)
      if (connection_->config.ordered_reductions || !nccl_can_reduce<A>(connection_->compute_major))
        return false;
    return find(members) != nullptr;
  }

  template <class A>
  void collective(const Native& native, std::span<const int> members, const std::byte* send,
                  std::byte* receive, Index elements, const Options& options, Stream stream) const {
    using T = typename A::Element;
    constexpr ncclDataType_t type = nccl_type(element_type<T>);
    constexpr ncclRedOp_t op = nccl_op(A::reduction);
    ncclComm_t handle = find(members)->handle;
    const auto count = static_cast<std::size_t>(elements);
    const std::size_t bytes = count * sizeof(T);
    communicate(handle, "a collective of NCCL's", options, stream, [&](Stream on) {
      switch (native.kind) {
        case NativeKind::all_gather: return ncclAllGather(send, receive, bytes, ncclUint8, handle, on);
        case NativeKind::all_to_all: return ncclAlltoAll(send, receive, bytes, ncclUint8, handle, on);
        case NativeKind::broadcast:
          return ncclBroadcast(send, receive, bytes, ncclUint8, native.root, handle, on);
        case NativeKind::all_reduce: return ncclAllReduce(send, receive, count, type, op, handle, on);
        default: return ncclReduceScatter(send, receive, count, type, op, handle, on);
      }
    });
  }

 private:
  template <class Call>
  void communicate(ncclComm_t handle, const char* name, const Options& options, Stream stream,
                   const Call& call) const {
    connection_->enqueue(stream, [&](Stream on) {
      connection_->ensure(connection_->finish(call(on), handle, name, options.timeout));
    });
  }

  /// NCCL connects two ranks when they first talk, and keeps the host until both have come. A call that timed
  /// out there could not say who is missing, so the checked mode connects at once.
  void connect(Timeout timeout) const {
    if (!connection_->config.checked || size() == 1 || uses_peer_kernels()) return;
    const OnDevice current(connection_->device);
    exchange_headers({.timeout = timeout}, connection_->side_stream);
    connection_->ensure(connection_->await_stream(connection_->side_stream, timeout));
  }

  bool copy_headers(void* to, const void* from, cudaMemcpyKind kind) const {
    cudaStream_t side = connection_->side_stream;
    return connection_->succeeds(cudaMemcpyAsync(to, from, group_->header_bytes(), kind, side),
                                 "cudaMemcpyAsync") &&
           connection_->succeeds(cudaStreamSynchronize(side), "cudaStreamSynchronize");
  }

  void exchange_headers(const Options& options, Stream stream) const {
    List<Message> sends;
    List<Message> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      sends.push_back({peer, group_->headers + peer * sizeof(Header), sizeof(Header)});
      receives.push_back({peer, group_->headers + (size() + peer) * sizeof(Header), sizeof(Header)});
    }
    exchange(sends.all(), receives.all(), options, stream);
  }

  /// Whether all headers have arrived by the deadline.
  bool hear_all(const List<Header>& headers, const Signature& signature, const Options& options,
                Stream stream) const {
    // The last call's headers may still be on their way.
    connection_->ensure(connection_->await_stream(stream, options.timeout));
    connection_->ensure(copy_headers(group_->headers, headers.begin(), cudaMemcpyHostToDevice));
    exchange_headers(options, stream);
    return connection_->await(
        [&] { return cudaStreamQuery(stream); }, options.timeout,
        [&] { return text({to_text(signature), " waited for its peers and did not hear from all"}); });
  }

  Communicator* find(std::span<const int> members) const {
    if (std::ssize(members) == size() && std::ranges::is_sorted(members)) return group_;
    return connection_->find(*group_, members);
  }
};

/// Gives each axis its communicator now, so that preparing a call never has to.
template <int Axis = 0, class Device>
Device with_axes(const Device& mesh) {
  if constexpr (Axis < Device::axes) {
    mesh.with_options({.timeout = setup_timeout(mesh.options().timeout)}).template submesh<Axis>();
    with_axes<Axis + 1>(mesh);
  }
  return mesh;
}

}  // namespace shardwright::detail::nccl
