// SPDX-License-Identifier: MIT
// What all of one rank's meshes on one GPU share: their communicators, their streams and their memory.
#pragma once

#include <cstdlib>
#include <mutex>

#include "shardwright/backend/nccl/watchdog.cuh"

namespace shardwright::nccl {

/// The same on every rank, but for the stream.
struct Config {
  /// For calls that name no stream. It must outlive the mesh.
  cudaStream_t stream = nullptr;
  /// Reduce terms in rank order and convert once, as on threads, in place of NCCL's own reductions.
  bool ordered_reductions = false;
  /// Ranks compare each call before anything is written. That waits on the host, except during graph capture.
  bool checked = false;
  /// For the mesh's own communicators, which inherit nothing from the caller's. They do not block unless this
  /// says so, and its `splitShare` is ignored.
  ncclConfig_t communicators = NCCL_CONFIG_INITIALIZER;
  /// Unless it is 0, the mesh's memory comes from a heap of so many bytes, and a mesh or sub-mesh whose GPUs
  /// can all address one another runs as on the peer back end.
  std::int64_t peer_bytes = 0;
};

}  // namespace shardwright::nccl

namespace shardwright::detail::nccl {

/// Making communicators takes NCCL seconds. Once every rank has come, a short timeout does not cut that off.
inline Timeout setup_timeout(Timeout timeout) {
  return timeout < Options().timeout ? Options().timeout : timeout;
}

/// It works on communicators of its own, split from the caller's, so that it may abort them.
class Connection : public Watchdog {
 public:
  const shardwright::nccl::Config config;
  int compute_major = 0;  ///< the lowest of any rank's, so that all make the same calls

  Connection(const shardwright::nccl::Config& settings, Timeout deadline)
      : Watchdog(settings.stream, deadline), config(settings) {}

  ~Connection() {
    if (side_stream == nullptr) return;
    is_healthy();
    node = nullptr;
    retired_.insert(retired_.end(), gathered_.begin(), gathered_.end());
    for (const Communicator& own : communicators_) retired_.push_back(own.headers);
    free_retired();
    destroy_communicators();
    await_end(Background(device, [go_between = go_between_, fault = processor.fault] {
      ncclCommDestroy(go_between);
      cudaFreeHost(fault);
    }));
  }

  /// Collective over `borrowed`.
  Communicator& open(ncclComm_t borrowed, Index staging_bytes) {
    if (config.peer_bytes < 0) fail<UsageError>({"nccl::Config: peer_bytes must be 0 or more."});
    if (borrowed == nullptr) fail<UsageError>({"nccl::make_mesh: the communicator is null."});
    if (const char* const shares = std::getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
        shares != nullptr && std::strtoll(shares, nullptr, 0) == 1)
      fail<UsageError>(
          {"nccl::make_mesh: under NCCL_COMM_SPLIT_SHARE_RESOURCES=1, a timeout of the mesh's would break "
           "the "
           "caller's communicator too. Unset it, and set splitShare in the configs that need it."});
    Communicator& all = communicators_.emplace_back();
    const auto ask = [&](ncclResult_t result, const char* call) {
      ensure(finish(result, borrowed, call, timeout));
    };
    int size = 0;
    ask(ncclInProgress, "initialising the communicator");
    ask(ncclCommUserRank(borrowed, &all.rank), "ncclCommUserRank");
    ask(ncclCommCount(borrowed, &size), "ncclCommCount");
    rank = all.rank;
    all = {Communicator::whole(rank, size)};
    ask(ncclCommCuDevice(borrowed, &device), "ncclCommCuDevice");
    const OnDevice current(device);
    require(cudaDeviceGetAttribute(&compute_major, cudaDevAttrComputeCapabilityMajor, device),
            "cudaDeviceGetAttribute");
    use_device();
    require(cudaHostAlloc(&processor.fault, sizeof(Fault), cudaHostAllocPortable | cudaHostAllocMapped),
            "cudaHostAlloc");
    *processor.fault = {};
    if (size == 1) return all;
    // A child has its parent's abort flag if the parent says so, and the caller's may. One that is in the
    // middle of a split can be neither aborted nor destroyed, so it is kept only afterwards.
    ncclComm_t go_between = split(borrowed, 0, all.rank, timeout);
    all.handle = split(go_between, 0, all.rank, setup_timeout(timeout));
    go_between_ = go_between;
    allocate_headers(all);
    const auto all_gather = [&](std::span<const std::byte> own, std::span<std::byte> every) {
      gather(all, own, every);
    };
    const auto capabilities =
        peer::gather_values(all_gather, size, Capability{compute_major, config.peer_bytes > 0});
    compute_major = std::ranges::min_element(capabilities, {}, &Capability::compute_major)->compute_major;
    if (std::ranges::count(capabilities, config.peer_bytes > 0, &Capability::wants_peers) < size)
      fail<MismatchError>(
          {"ranks disagree on nccl::Config: peer_bytes must be 0 on all of them, or on none."});
    if (config.peer_bytes > 0)
      join({rank, size, device, peer::this_process(), all_gather}, all,
           {config.peer_bytes, staging_bytes, "Config::peer_bytes"}, 0, true, all_gather);
    return all;
  }

  Communicator* find(const Communicator& parent, std::span<const int> members) {
    const auto same = [&](int member, int peer) { return member == parent.member(peer); };
    for (Communicator& own : communicators_)
      if (own.parent == &parent && std::ranges::equal(own.members.all(), members, same)) return &own;
    return nullptr;
  }

  const Communicator& whole() const { return communicators_.front(); }

  /// It has no handle: its messages go through that of the whole mesh.
  Communicator& find_pair(const detail::Communicator& pair) {
    for (Communicator& own : communicators_)
      if (own.is_same_group(pair)) return own;
    const OnDevice current(device);
    allocate_headers(communicators_.emplace_back(Communicator{pair}));
    return communicators_.back();
  }

  /// Collective over `parent`.
  Communicator& add(const Communicator& parent, std::span<const int> members, Timeout deadline) {
    check();
    const OnDevice current(device);
    Communicator& part = communicators_.emplace_back(Communicator{parent.subset(members), &parent});
    if (part.size() == 1) return part;
    part.handle = split(parent.handle, members[0], part.rank, deadline);
    allocate_headers(part);
    return part;
  }

  /// It does not wait for the caller's streams, unless memory is left over from a capture.
  std::byte* allocate(Index bytes) {
    if (node != nullptr) return Watchdog::allocate(bytes);
    std::byte* data = nullptr;
    cudaError_t status = cudaMalloc(&data, static_cast<std::size_t>(bytes));
    if (status == cudaErrorMemoryAllocation && free_retired()) {
      cudaGetLastError();
      status = cudaMalloc(&data, static_cast<std::size_t>(bytes));
    }
    if (status != cudaSuccess)
      require(status, text({"cudaMalloc of ", bytes, " bytes on device ", device}).c_str());
    free_retired();
    return data;
  }

  /// CUDA cannot say whether a thread captures. Where the mesh knows that it may, the memory is kept for now,
  /// since the graph may use it. Otherwise the free is one that no capture minds.
  void free(std::byte* block, Index bytes) {
    if (node != nullptr) return Watchdog::free(block, bytes);
    const OnDevice current(device);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
    if (cudaStreamIsCapturing(config.stream, &status) != cudaSuccess) cudaGetLastError();
    if (!may_be_capturing_ && status == cudaStreamCaptureStatusNone) return free_by_deadline({block});
    const std::lock_guard lock(retired_mutex_);
    retired_.push_back(block);
  }

  /// For calls that no capture allows. Returns whether any memory had been kept.
  bool free_retired() {
    if (node != nullptr) Watchdog::free_retired();
    may_be_capturing_ = false;
    std::unique_lock lock(retired_mutex_);
    const std::vector<void*> blocks = std::exchange(retired_, {});
    lock.unlock();
    if (!blocks.empty()) free_by_deadline(blocks);
    return !blocks.empty();
  }

 private:
  struct Capability {
    int compute_major;
    bool wants_peers;
  };

  ncclComm_t split(ncclComm_t parent, int colour, int key, Timeout deadline) {
    ncclConfig_t settings = config.communicators;
    settings.blocking = settings.blocking == 1 ? 1 : 0;
    settings.splitShare = 0;
    // On a non-blocking parent the split returns at once, and writes the handle when the peers have come.
    // That may be after the deadline, so its place is then left behind.
    auto* const place = new ncclComm_t();
    const ncclResult_t result = ncclCommSplit(parent, colour, key, place, &settings);
    ensure(finish(result == ncclSuccess ? ncclInProgress : result, parent, "ncclCommSplit", deadline));
    const std::unique_ptr<ncclComm_t> child(place);
    ensure(finish(ncclInProgress, *child, "ncclCommSplit", deadline));
    return *child;
  }

  void allocate_headers(Communicator& own) {
    if (config.checked) require(cudaMalloc(&own.headers, own.header_bytes()), "cudaMalloc");
  }

  /// Of the host's bytes, while the mesh is made.
  void gather(const Communicator& all, std::span<const std::byte> own, std::span<std::byte> every) {
    std::byte* lines = nullptr;
    require(cudaMalloc(&lines, every.size()), "cudaMalloc");
    gathered_.push_back(lines);
    std::byte* const line = lines + static_cast<std::size_t>(rank) * own.size();
    cuda::copy_now(side_stream, line, own.data(), std::ssize(own), cudaMemcpyHostToDevice);
    ensure(finish(ncclAllGather(line, lines, own.size(), ncclUint8, all.handle, side_stream), all.handle,
                  "ncclAllGather", setup_timeout(timeout)));
    ensure(await_stream(side_stream, setup_timeout(timeout)));
    cuda::copy_now(side_stream, every.data(), lines, std::ssize(every), cudaMemcpyDeviceToHost);
  }

  ncclComm_t go_between_ = nullptr;
  std::vector<void*> gathered_;  // kept to the end, since freeing would wait for the device
  std::mutex retired_mutex_;
  std::vector<void*> retired_;
};

}  // namespace shardwright::detail::nccl
