// SPDX-License-Identifier: MIT
// Which ranks can address one another. They are a node, and have numbers of their own in it.
#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "shardwright/backend/cuda/runtime.cuh"
#include "shardwright/core/digest.hpp"
#include "shardwright/core/peer_addresses.hpp"

namespace shardwright::detail::peer {

using cuda::require;

/// Process ids repeat between containers, so this is drawn.
inline std::uint64_t this_process() {
  static const std::uint64_t number = std::uint64_t{std::random_device()()} << 32 | std::random_device()();
  return number;
}

/// `all_gather(own, all)` exchanges the host's bytes. Returns every rank's `own`.
template <class T, class AllGather>
std::vector<T> gather_values(const AllGather& all_gather, int ranks, const T& own) {
  std::vector<T> all(static_cast<std::size_t>(ranks));
  all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

struct Member {
  cudaUUID_t gpu;
  std::uint64_t process;
  int rank;    ///< in the whole mesh
  int device;  ///< as its own process numbers them

  bool shares_gpu(const Member& other) const { return std::memcmp(&gpu, &other.gpu, sizeof(gpu)) == 0; }
};

class Members {
 public:
  /// If the node is not the whole mesh: the first rank's reason.
  std::string obstacle;

  /// Collective over the whole mesh. Ranks that see the same others, and no more than a node may have, are
  /// one. Any other is alone.
  template <class AllGather>
  Members(int rank, int ranks, int device, std::uint64_t process, const AllGather& all_gather) {
    const std::vector<Member> all =
        gather_values(all_gather, ranks, Member{gpu_of(device), process, rank, device});
    for (int peer = 0; peer < ranks; ++peer)
      if (all[peer].rank != peer)
        fail<UsageError>({"make_mesh: the all-gather has the bytes of rank ", all[peer].rank,
                          " where those of rank ", peer,
                          " belong. Give each rank its own number, and gather in that order."});
    const std::vector<Sight> sights = gather_values(all_gather, ranks, look_at(all, rank));
    const auto sees_others = [&](const Member& peer) {
      return sights[peer.rank].digest != sights[rank].digest;
    };
    if (size() > most_node_ranks || std::ranges::any_of(members_, sees_others)) members_ = {all[rank]};
    own_ = number_of(rank);
    const auto blind = std::ranges::find_if(sights, [](const Sight& sight) { return sight.hidden >= 0; });
    if (blind != sights.end())
      obstacle =
          text({"the GPU of rank ", blind - sights.begin(), reasons[blind->reason], " rank ", blind->hidden});
  }

  int size() const { return static_cast<int>(members_.size()); }
  int own() const { return own_; }
  const Member& operator[](int number) const { return members_[static_cast<std::size_t>(number)]; }

  /// Of a rank of the whole mesh, or -1.
  int number_of(int rank) const {
    const auto found = std::ranges::find(members_, rank, &Member::rank);
    return found == members_.end() ? -1 : static_cast<int>(found - members_.begin());
  }
  bool shares_process(int number) const { return (*this)[number].process == (*this)[own_].process; }
  bool share_process() const {
    return std::ranges::count(members_, (*this)[own_].process, &Member::process) == size();
  }
  bool share_gpus() const {
    for (int one = 0; one < size(); ++one)
      for (int other = 0; other < one; ++other)
        if ((*this)[one].shares_gpu((*this)[other])) return true;
    return false;
  }
  /// With this one.
  int on_own_gpu() const {
    return static_cast<int>(
        std::ranges::count_if(members_, [&](const Member& peer) { return peer.shares_gpu((*this)[own_]); }));
  }

 private:
  enum Reason { unseen, no_access, no_atomics, none };
  static constexpr const char* reasons[] = {" is in a process that does not see the GPU of",
                                            " cannot address the memory of",
                                            " has no native atomics, such as NVLink's, to the GPU of"};

  struct Sight {
    std::uint64_t digest = 0;  // of the ranks that it can address
    int hidden = -1;           // the first that it cannot
    int reason = none;
  };

  static cudaUUID_t gpu_of(int device) {
    cudaDeviceProp properties;
    require(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
    return properties.uuid;
  }

  /// CUDA promises the system's scope on a peer's memory only with native atomics.
  static Reason obstacle_between(int device, int peer) {
    int has = 0;
    if (device == peer) return none;
    require(cudaDeviceCanAccessPeer(&has, device, peer), "cudaDeviceCanAccessPeer");
    if (has == 0) return no_access;
    require(cudaDeviceGetP2PAttribute(&has, cudaDevP2PAttrNativeAtomicSupported, device, peer),
            "cudaDeviceGetP2PAttribute");
    return has == 0 ? no_atomics : none;
  }

  Sight look_at(const std::vector<Member>& all, int rank) {
    int devices = 0;
    require(cudaGetDeviceCount(&devices), "cudaGetDeviceCount");
    std::vector<Member> visible;
    for (int device = 0; device < devices; ++device) visible.push_back({gpu_of(device), 0, 0, device});
    Sight sight;
    for (const Member& peer : all) {
      const auto gpu =
          std::ranges::find_if(visible, [&](const Member& each) { return each.shares_gpu(peer); });
      const Reason reason = gpu == visible.end() ? unseen : obstacle_between(all[rank].device, gpu->device);
      if (reason == none) {
        members_.push_back(peer);
        sight.digest = digest_of_number(peer.rank, sight.digest);
      } else if (sight.hidden < 0) {
        sight = {sight.digest, peer.rank, reason};
      }
    }
    return sight;
  }

  std::vector<Member> members_;
  int own_ = 0;
};

}  // namespace shardwright::detail::peer
