// SPDX-License-Identifier: MIT
// What all of one rank's meshes on one GPU share: their communicators, their streams and their memory.
#pragma once

#include <cstdlib>
#include <mutex>

#include "shardwright/backend/nccl/watchdog.cuh"
#include "shardwright/kernels/cuda/launch.cuh"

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
  int compute_major = 0;               ///< the lowest of any rank's, so that all make the same calls
  cudaStream_t side_stream = nullptr;  ///< for work that must not queue behind the caller's
  cuda::Processor processor;           ///< its Fault is pinned, and mapped into the device
  std::vector<cudaEvent_t> events;     ///< each marks the end of a prepared call's latest work

  Connection(const shardwright::nccl::Config& settings, Timeout deadline)
      : Watchdog(deadline), config(settings) {}

  ~Connection() {
    if (side_stream == nullptr) return;
    retired_.push_back(capability_);
    for (const Communicator& own : communicators_) retired_.push_back(own.headers);
    free_retired();
    destroy_communicators();
    await_end(Background(device, [go_between = go_between_, stream = side_stream, fault = processor.fault] {
      ncclCommDestroy(go_between);
      cudaStreamDestroy(stream);
      cudaFreeHost(fault);
    }));
  }

  /// Collective over `borrowed`.
  Communicator& open(ncclComm_t borrowed) {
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
    all = {Communicator::whole(all.rank, size)};
    ask(ncclCommCuDevice(borrowed, &device), "ncclCommCuDevice");
    const OnDevice current(device);
    require(cudaDeviceGetAttribute(&compute_major, cudaDevAttrComputeCapabilityMajor, device),
            "cudaDeviceGetAttribute");
    require(cudaDeviceGetAttribute(&processor.multiprocessors, cudaDevAttrMultiProcessorCount, device),
            "cudaDeviceGetAttribute");
    require(cudaStreamCreateWithFlags(&side_stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    require(cudaHostAlloc(&processor.fault, sizeof(Fault), cudaHostAllocPortable | cudaHostAllocMapped),
            "cudaHostAlloc");
    *processor.fault = {};
    load_kernels();
    if (size == 1) return all;
    // A child has its parent's abort flag if the parent says so, and the caller's may. One that is in the
    // middle of a split can be neither aborted nor destroyed, so it is kept only afterwards.
    ncclComm_t go_between = split(borrowed, 0, all.rank, timeout);
    all.handle = split(go_between, 0, all.rank, setup_timeout(timeout));
    go_between_ = go_between;
    allocate_headers(all);
    find_lowest_capability(all.handle);
    return all;
  }

  /// Those that have not been loaded yet, such as a plug-in's. @pre The device is current.
  void load_kernels() { cuda::KnownKernel::load_new(loaded_kernels_); }

  Communicator* find(const Communicator& parent, std::span<const int> members) {
    const auto same = [&](int member, int peer) { return member == parent.member(peer); };
    for (Communicator& own : communicators_)
      if (own.parent == &parent && std::ranges::equal(own.members.all(), members, same)) return &own;
    return nullptr;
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

  /// Calls `work` with the stream to use for `stream`. A per-thread handle will not do, since a rank may
  /// change threads and NCCL launches on a thread of its own, so all such work goes through one stream.
  template <class Work>
  void enqueue(cudaStream_t stream, const Work& work) {
    const OnDevice current(device);
    if (!is_per_thread(stream)) return work(stream);
    ensure(for_threads_.fork(stream), "ordering two streams");
    work(for_threads_.handle());
    ensure(for_threads_.join(stream), "ordering two streams");
  }

  void note_capture() { was_captured_ = may_be_capturing_ = true; }

  /// CUDA cannot say whether a thread captures. Where the mesh knows that it may, the memory is kept for now,
  /// since the graph may use it. Otherwise the free is one that no capture minds.
  void free(void* block) {
    const OnDevice current(device);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
    if (cudaStreamIsCapturing(config.stream, &status) != cudaSuccess) cudaGetLastError();
    if (!may_be_capturing_ && status == cudaStreamCaptureStatusNone) return free_by_deadline({block});
    const std::lock_guard lock(retired_mutex_);
    retired_.push_back(block);
  }

  /// For calls that no capture allows. Returns whether any memory had been kept.
  bool free_retired() {
    may_be_capturing_ = false;
    std::unique_lock lock(retired_mutex_);
    const std::vector<void*> blocks = std::exchange(retired_, {});
    lock.unlock();
    if (!blocks.empty()) free_by_deadline(blocks);
    return !blocks.empty();
  }

  /// Raises, once, the bad data that a kernel has met. Collective calls never do: a rank that left one out
  /// for that would leave its peers waiting.
  void check_data() {
    Fault* const fault = processor.fault;
    if (*static_cast<const char* volatile*>(&fault->message) == nullptr) return;
    std::atomic_thread_fence(std::memory_order_acquire);
    raise_fault(std::exchange(*fault, {}), communicators_.front().rank);
  }

  bool await_stream(cudaStream_t stream, Timeout deadline) {
    if (is_per_thread(stream) && !succeeds(for_threads_.join(stream), "ordering two streams")) return false;
    return await([&] { return cudaStreamQuery(stream); }, deadline,
                 [] { return "the stream's work did not finish"; });
  }

  /// Waits for the rank's calls, on any stream, and for the mesh's stream.
  void settle() {
    for (cudaEvent_t event : events)
      await([&] { return cudaEventQuery(event); }, timeout, [] { return "a call did not finish"; });
    await_stream(config.stream, timeout);
  }

 private:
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

  void find_lowest_capability(ncclComm_t all) {
    require(cudaMalloc(&capability_, 1), "cudaMalloc");
    require(cudaMemsetAsync(capability_, compute_major, 1, side_stream), "cudaMemsetAsync");
    ensure(finish(ncclAllReduce(capability_, capability_, 1, ncclUint8, ncclMin, all, side_stream), all,
                  "ncclAllReduce", setup_timeout(timeout)));
    ensure(await_stream(side_stream, setup_timeout(timeout)));
    std::uint8_t lowest = 0;
    require(cudaMemcpyAsync(&lowest, capability_, 1, cudaMemcpyDeviceToHost, side_stream), "cudaMemcpyAsync");
    require(cudaStreamSynchronize(side_stream), "cudaStreamSynchronize");
    compute_major = lowest;
  }

  ncclComm_t go_between_ = nullptr;
  SideStream for_threads_;
  void* capability_ = nullptr;  // on the device
  Index loaded_kernels_ = 0;
  std::atomic<bool> may_be_capturing_ = false;
  std::mutex retired_mutex_;
  std::vector<void*> retired_;
};

}  // namespace shardwright::detail::nccl
