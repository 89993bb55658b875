// SPDX-License-Identifier: MIT
// A piece of each rank's device memory, made visible to the others of its node: by peer access within a
// process, and by CUDA IPC between processes, where it has another address in each.
#pragma once

#include <array>

#include "shardwright/backend/peer/members.cuh"
#include "shardwright/comm/communicator.hpp"

namespace shardwright::detail::peer {

using Addresses = std::array<Index, most_node_ranks>;  // by the numbers of a node

class Mapping {
 public:
  Addresses theirs = {};   ///< where this rank sees each peer's piece
  Addresses seen_at = {};  ///< where each peer sees this rank's
  unsigned members = 0;    ///< a bit for each rank of the node that takes part

  Mapping() = default;
  /// Collective over `group`. If any rank fails, or brings a `status` other than success, all raise the error
  /// that `refuse(rank, status)` raises. @pre The device is current.
  template <class AllGather, class Refuse>
  Mapping(const Members& node, const Communicator& group, const void* data, Index bytes, cudaError_t status,
          const AllGather& all_gather, const Refuse& refuse) {
    Offer offer{address_of(data), 0, {}, status};
    if (status == cudaSuccess && bytes != 0) offer.status = describe(offer, bytes, node[node.own()].device);
    if (bytes == 0) offer.address = 0;
    const std::vector<Offer> offers = gather_values(all_gather, group.size(), offer);
    check(offers, group, refuse);

    Reply reply{};
    for (int peer = 0; peer < group.size(); ++peer) {
      const int number = node.number_of(group.member(peer));
      if (number < 0) continue;
      members |= 1U << number;
      if (reply.status == cudaSuccess) reply.status = map(node, number, offers[peer]);
    }
    reply.theirs = theirs;
    const std::vector<Reply> replies = gather_values(all_gather, group.size(), reply);
    check(replies, group, refuse);
    for (int peer = 0; peer < group.size(); ++peer)
      if (const int number = node.number_of(group.member(peer)); number >= 0)
        seen_at[number] = replies[peer].theirs[node.own()];
  }

 private:
  struct Offer {
    Index address;
    Index offset;  // in its allocation, which is what CUDA exports
    cudaIpcMemHandle_t handle;
    cudaError_t status;
  };
  struct Reply {
    Addresses theirs;
    cudaError_t status;
  };
  struct Close {
    void operator()(void* base) const { cudaIpcCloseMemHandle(base); }
  };

  static void check(const auto& all, const Communicator& group, const auto& refuse) {
    for (int peer = 0; peer < group.size(); ++peer) {
      if (all[peer].status == cudaSuccess) continue;
      if (peer == group.rank) cudaGetLastError();
      refuse(group.member(peer), all[peer].status);
    }
  }

  /// Memory that has no handle, such as a pool's, is not reached by peer access either.
  static cudaError_t describe(Offer& offer, Index bytes, int device) {
    cudaPointerAttributes attributes;
    if (const cudaError_t status =
            cudaPointerGetAttributes(&attributes, reinterpret_cast<void*>(offer.address));
        status != cudaSuccess)
      return status;
    if (attributes.type != cudaMemoryTypeDevice || attributes.device != device)
      return cudaErrorInvalidDevicePointer;
    void* function = nullptr;  // the runtime has no such call, and programs need not link the driver
    if (const cudaError_t status = cudaGetDriverEntryPointByVersion(
            "cuMemGetAddressRange", &function, CUDART_VERSION, cudaEnableDefault, nullptr);
        status != cudaSuccess)
      return status;
    unsigned long long base = 0;
    std::size_t size = 0;
    if (reinterpret_cast<int (*)(unsigned long long*, std::size_t*, unsigned long long)>(function)(
            &base, &size, static_cast<unsigned long long>(offer.address)) != 0)
      return cudaErrorInvalidDevicePointer;
    offer.offset = offer.address - static_cast<Index>(base);
    if (bytes < 0 || bytes > static_cast<Index>(size) - offer.offset) return cudaErrorInvalidValue;
    return cudaIpcGetMemHandle(&offer.handle, reinterpret_cast<void*>(base));
  }

  cudaError_t map(const Members& node, int number, const Offer& offer) {
    theirs[number] = offer.address;
    if (offer.address == 0) return cudaSuccess;
    if (node.shares_process(number)) {
      if (node[number].shares_gpu(node[node.own()])) return cudaSuccess;
      const cudaError_t status = cudaDeviceEnablePeerAccess(node[number].device, 0);
      return status == cudaErrorPeerAccessAlreadyEnabled ? (cudaGetLastError(), cudaSuccess) : status;
    }
    void* base = nullptr;
    const cudaError_t status = cudaIpcOpenMemHandle(&base, offer.handle, cudaIpcMemLazyEnablePeerAccess);
    if (status == cudaSuccess) imports_.emplace_back(base);
    theirs[number] = address_of(base) + offer.offset;
    return status;
  }

  std::vector<std::unique_ptr<void, Close>> imports_;
};

}  // namespace shardwright::detail::peer
