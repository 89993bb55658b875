// SPDX-License-Identifier: MIT
// What all of one rank's meshes on one GPU share: their communicators, their failure and their deadlines.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "shardwright/backend/nccl/runtime.cuh"
#include "shardwright/comm/communicator.hpp"
#include "shardwright/comm/concepts.hpp"
#include "shardwright/comm/failure.hpp"
#include "shardwright/kernels/cuda/launch.cuh"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0), "Shardwright needs NCCL 2.28 or later.");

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

/// For the checked mode.
struct Header {
  std::uint64_t call = 0;  ///< 0 until it has arrived
  CallHeader details;
};

/// A rank that is alone has no handle.
struct Communicator : detail::Communicator {
  const Communicator* parent = nullptr;
  ncclComm_t handle = nullptr;
  std::byte* headers = nullptr;  ///< on the device: those that go out, and then those that come in

  std::size_t header_bytes() const { return 2 * static_cast<std::size_t>(size()) * sizeof(Header); }
};

/// It works on communicators of its own, split from the caller's, so that it may abort them: that is the only
/// way to free a stream that waits for a rank that will not come.
class Connection : Pinned {
 public:
  const shardwright::nccl::Config config;
  const Timeout timeout;  ///< for waits that belong to no call
  int device = 0;
  int compute_major = 0;               ///< the lowest of any rank's, so that all make the same calls
  cudaStream_t side_stream = nullptr;  ///< for work that must not queue behind the caller's
  cuda::Processor processor;           ///< its Fault is pinned, and mapped into the device
  std::vector<cudaEvent_t> events;     ///< each marks the end of a prepared call's latest work
  bool was_captured = false;           ///< a graph may hold its communicators

  Connection(const shardwright::nccl::Config& settings, Timeout deadline)
      : config(settings), timeout(deadline) {}

  /// It waits by the deadline. NCCL keeps a communicator until the last graph that holds it is destroyed, so
  /// what is not done by then goes on in the background.
  ~Connection() {
    if (side_stream == nullptr) return;
    retire(capability_, 0);
    for (const Communicator& own : communicators_) retire(own.headers, 0);
    free_retired();
    is_healthy();  // one that has an error must be aborted
    end_communicators(ncclCommDestroy);
    await_end(*ending_);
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
  void load_kernels() {
    const cuda::KnownKernel* kernel = cuda::KnownKernel::newest;
    if (std::ranges::count(loaded_, kernel) > 0) return;
    loaded_.push_back(kernel);
    // One that has no code for this device fails again when it is launched.
    for (cudaFuncAttributes unused; kernel != nullptr; kernel = kernel->older)
      if (cudaFuncGetAttributes(&unused, kernel->function) != cudaSuccess) cudaGetLastError();
  }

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

  // Freeing device memory waits for the whole device, and is illegal during capture. So a destructor only
  // retires it, and it is freed where the rank may wait.

  /// From any thread.
  void retire(void* data, Index bytes) {
    const std::lock_guard lock(retired_mutex_);
    if (data != nullptr) retired_.push_back(data);
    retired_bytes_ += bytes;
  }

  /// Whether there was anything to free. If the device is stuck at the deadline, the mesh fails.
  bool free_retired() {
    std::unique_lock lock(retired_mutex_);
    if (retired_.empty()) return false;
    const Background freeing(device, [blocks = std::exchange(retired_, {})] {
      for (void* block : blocks) cudaFree(block);
    });
    retired_bytes_ = 0;
    lock.unlock();
    if (!poll_for(timeout, [&] { return !is_healthy() || freeing.is_done(); }, longest_rest_microseconds))
      time_out("freeing memory waits for all work on the device, which did not finish", timeout);
    await_end(freeing);
    return true;
  }

  /// Unless it would have to wait for a call that is under way, and there is little to gain.
  void free_retired_if_idle() {
    const RelaxedCapture relaxed;
    const auto is_busy = [](cudaEvent_t event) { return cudaEventQuery(event) == cudaErrorNotReady; };
    if (retired_bytes_ > most_retired_bytes || (retired_bytes_ > 0 && std::ranges::none_of(events, is_busy)))
      free_retired();
  }

  void check() { ensure(is_healthy()); }
  /// Raises, once, the bad data that a kernel has met. Collective calls never do: a rank that left one out
  /// for that would leave its peers waiting.
  void check_data() {
    Fault* const fault = processor.fault;
    if (*static_cast<const char* volatile*>(&fault->message) == nullptr) return;
    std::atomic_thread_fence(std::memory_order_acquire);
    raise_fault(std::exchange(*fault, {}), communicators_.front().rank);
  }
  void ensure(bool succeeded) const {
    if (!succeeded) failure_.cause().raise();
  }
  void ensure(cudaError_t status, const char* call) { ensure(succeeds(status, call)); }

  // These report a failure by returning false, so that destructors can use them. The first failure aborts
  // every communicator, and stays.

  bool succeeds(cudaError_t status, const char* call) {
    if (status == cudaSuccess) return true;
    cudaGetLastError();
    return record(Failure::engine, cuda_text(status, call), status);
  }

  /// A non-blocking communicator's work is on the stream only once this has returned.
  bool finish(ncclResult_t result, ncclComm_t handle, const char* call, Timeout deadline) {
    const auto settled = [&] {
      if (result == ncclInProgress)
        if (const ncclResult_t asked = ncclCommGetAsyncError(handle, &result); asked != ncclSuccess)
          result = asked;
      return result != ncclInProgress;
    };
    if (!poll_for(deadline, settled, longest_rest_microseconds))
      return time_out(text({call, " did not finish"}), deadline);
    return succeeds(result, handle, call);
  }

  /// `query()` is cudaStreamQuery's or cudaEventQuery's answer. After a timeout, `waiting()` says for what.
  template <class Query, class Describe>
  bool await(const Query& query, Timeout deadline, const Describe& waiting) {
    const RelaxedCapture relaxed;
    cudaError_t status = cudaErrorNotReady;
    const auto ended = [&] { return !is_healthy() || (status = query()) != cudaErrorNotReady; };
    if (!poll_for(deadline, ended, longest_rest_microseconds)) return time_out(waiting(), deadline);
    return !failure_.is_set() && succeeds(status, "work on the stream");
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

  bool disagree(std::string cause) { return record(Failure::mismatch, std::move(cause), 0); }
  bool has_timed_out() const { return failure_.is_set() && failure_.cause().kind == Failure::timeout; }
  void add_to_cause(const std::string& more) { failure_.add_words(more); }

 private:
  static constexpr Index longest_rest_microseconds = 50;
  static constexpr Index most_retired_bytes = 256 << 20;
  /// For clean-up that may be waiting for a graph, or for a peer that has failed.
  static constexpr Timeout grace{5000};

  bool is_healthy() {
    for (const Communicator& own : communicators_) {
      ncclResult_t result = ncclSuccess;
      if (own.handle != nullptr) ncclCommGetAsyncError(own.handle, &result);
      if (result != ncclInProgress && !succeeds(result, own.handle, "a transfer")) return false;
    }
    return !failure_.is_set();
  }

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

  /// Aborts or destroys them all, and returns once each has been told. In one group, every abort flag is up
  /// before the first communicator frees its memory, which waits for the kernels of the others. The flags
  /// stay up, so a graph that is replayed later does not hang.
  void end_communicators(ncclResult_t (*end)(ncclComm_t)) {
    if (ending_) return;
    std::vector<ncclComm_t> handles;
    for (Communicator& own : communicators_)
      if (own.handle != nullptr) handles.push_back(std::exchange(own.handle, nullptr));
    const auto told = std::make_shared<std::atomic<bool>>(false);
    ending_.emplace(device, [end, handles, told] {
      ncclGroupStart();
      for (ncclComm_t handle : handles) end(handle);
      *told = true;
      ncclGroupEnd();
    });
    poll_for(timeout, [&] { return told->load(); }, longest_rest_microseconds);
  }

  void await_end(const Background& work) const {
    const bool may_be_stuck = was_captured || failure_.is_set();
    poll_for(
        may_be_stuck && grace < timeout ? grace : timeout, [&] { return work.is_done(); },
        longest_rest_microseconds);
  }

  bool time_out(const std::string& what, Timeout deadline) {
    return record(Failure::timeout, timeout_text(what, deadline), 0);
  }

  bool succeeds(ncclResult_t result, ncclComm_t handle, const char* call) {
    if (result == ncclSuccess) return true;
    const char* const meaning = ncclGetErrorString(result);
    return record(Failure::engine, text({call, " failed: ", meaning, " ", ncclGetLastError(handle)}), result);
  }

  bool record(Failure kind, std::string cause, int code) {
    if (kind != Failure::mismatch)
      cause = text({"rank ", communicators_.front().rank, ", on device ", device, ": ", cause});
    if (!failure_.set({kind, std::move(cause), code})) return false;
    // Every rank has seen a disagreement, and nothing is stuck; an abort could cut off a peer in mid-read.
    if (kind != Failure::mismatch) end_communicators(ncclCommAbort);
    return false;
  }

  std::list<Communicator> communicators_;
  ncclComm_t go_between_ = nullptr;
  std::optional<Background> ending_;
  FailureLatch failure_;
  SideStream for_threads_;
  void* capability_ = nullptr;  // on the device
  std::vector<const cuda::KnownKernel*> loaded_;
  std::mutex retired_mutex_;
  std::vector<void*> retired_;
  std::atomic<Index> retired_bytes_ = 0;
};

}  // namespace shardwright::detail::nccl
