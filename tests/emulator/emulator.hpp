// SPDX-License-Identifier: MIT
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>

struct ncclComm;

// Weak, so that a test linked with the real libraries still links and can ask `present()`.
#define SHARDWRIGHT_EMULATOR_API __attribute__((weak, visibility("default")))

/// What a test can ask of the emulator beyond the CUDA and NCCL interfaces.
/// Call nothing but `present()` unless `present()` is true.
namespace shardwright::emulator {

/// The calls that one host thread has made. A captured call counts once, when it is captured.
struct Counters {
  std::size_t kernel_launches = 0;
  std::size_t graph_launches = 0;
  std::size_t copies = 0;
  std::size_t memsets = 0;
  std::size_t device_allocations = 0;
  std::size_t pinned_allocations = 0;
  /// Calls that may block on the device: the synchronise calls, cudaMemcpy to or from the host, the frees.
  std::size_t host_synchronizations = 0;
  /// Calls of cudaStreamQuery, cudaEventQuery and cudaEventElapsedTime.
  std::size_t queries = 0;

  /// Outermost pairs of ncclGroupStart and ncclGroupEnd.
  std::size_t groups = 0;
  std::size_t sends = 0;
  std::size_t receives = 0;
  std::size_t all_gathers = 0;
  std::size_t reduce_scatters = 0;
  std::size_t all_reduces = 0;
  std::size_t broadcasts = 0;
  std::size_t all_to_alls = 0;
  std::size_t splits = 0;
  /// Through ncclSend and ncclRecv only.
  std::size_t bytes_sent = 0;
  std::size_t bytes_received = 0;

  [[nodiscard]] std::size_t collectives() const {
    return all_gathers + reduce_scatters + all_reduces + broadcasts + all_to_alls;
  }
  bool operator==(const Counters&) const = default;
};

/// The calling thread's counts since it started or last called `reset_counters()`.
SHARDWRIGHT_EMULATOR_API Counters counters();
SHARDWRIGHT_EMULATOR_API void reset_counters();

/// What the kernels that have run on one device did. An *access* is one load or store of a whole warp.
struct Profile {
  std::size_t kernels = 0;
  /// Of the PTX, over all threads. One whose predicate is false counts too.
  std::size_t instructions = 0;

  /// Of global memory. What several lanes of one access name counts once.
  std::size_t bytes_loaded = 0;
  std::size_t bytes_stored = 0;
  /// Those of them that are in another device's memory.
  std::size_t peer_bytes_loaded = 0;
  std::size_t peer_bytes_stored = 0;
  /// Those of both that moved 16 at a time.
  std::size_t vector_bytes = 0;
  /// Accesses that touch more than 8 sectors of 32 bytes, and use less than half of what those hold.
  std::size_t uncoalesced_loads = 0;
  std::size_t uncoalesced_stores = 0;
  /// The least over the kernels: the threads that its launch bounds keep on a multiprocessor, times the bytes
  /// that a thread loads, on average, before it uses one. Bytes that a block loads twice count once.
  std::size_t bytes_in_flight = 0;

  std::size_t shared_accesses = 0;
  /// The passes that those take because lanes want different words of one bank.
  std::size_t bank_conflicts = 0;
};

/// From now on, kernels that run on the calling thread's device are profiled, which makes them slow.
SHARDWRIGHT_EMULATOR_API void start_profile();
/// Ends that. Work that has been enqueued but has not run is not in it.
SHARDWRIGHT_EMULATOR_API Profile stop_profile();

/// The device and pinned allocations of the whole process that have not been freed.
SHARDWRIGHT_EMULATOR_API std::size_t live_allocations();

/// The order in which threads, warps, blocks and independent stream work take their turns.
enum class ThreadOrder { ascending, descending };

/// Starts as SHARDWRIGHT_EMULATOR_ORDER says. It applies when work runs, not when it is enqueued.
SHARDWRIGHT_EMULATOR_API ThreadOrder thread_order();
SHARDWRIGHT_EMULATOR_API void set_thread_order(ThreadOrder order);

/// With a seed other than 0, launches, blocks and warps take their turns by chance, and kernels on different
/// streams interleave. Starts as SHARDWRIGHT_EMULATOR_SEED says.
SHARDWRIGHT_EMULATOR_API std::uint64_t seed();
SHARDWRIGHT_EMULATOR_API void set_seed(std::uint64_t seed);

/// Whether a data race is a failure. Starts as SHARDWRIGHT_EMULATOR_RACES says. Change it only while no work
/// is enqueued.
SHARDWRIGHT_EMULATOR_API bool detects_races();
SHARDWRIGHT_EMULATOR_API void set_detects_races(bool detects);

/// From now on, one of the kernels whose name contains `kernel_name` is launched with one change: a barrier
/// or a fence is removed, an acquire or a release is dropped, or the scope of one of those or of an atomic is
/// narrowed. Changes are numbered from 0, in the order of the kernels' first launches and then of their code.
/// An empty name ends this. Call it only while no work is enqueued.
SHARDWRIGHT_EMULATOR_API void set_mutant(const std::string& kernel_name, int number);

/// What has come of the last `set_mutant`.
struct Mutant {
  /// Such as "bar.sync removed". Empty if no kernel that was launched has so many changes.
  std::string change;
  bool was_executed = false;
};
SHARDWRIGHT_EMULATOR_API Mutant mutant();

/// So many neighbouring devices can be given access to one another's memory, with or without native atomics.
/// At the start all 32 can, with them.
SHARDWRIGHT_EMULATOR_API void set_nodes(int devices_per_node = 32, bool has_atomics = true);

/// How long a blocking wait may see no progress anywhere, and how long one kernel may compute.
/// Starts as SHARDWRIGHT_EMULATOR_DEADLOCK_MS says, or at 30 seconds.
SHARDWRIGHT_EMULATOR_API std::chrono::milliseconds deadlock_time();
SHARDWRIGHT_EMULATOR_API void set_deadlock_time(std::chrono::milliseconds time);

/// What a device reports, as major * 10 + minor; 80 at the start. NCCL reduces fp8 from 90. Without a device,
/// it is set for all.
SHARDWRIGHT_EMULATOR_API void set_compute_capability(int capability, int device = -1);

/// Whether a communicator's first collective, and its first send to or receive from each peer, keep the host
/// until the peers have made theirs. Starts as SHARDWRIGHT_EMULATOR_CONNECT says.
SHARDWRIGHT_EMULATOR_API bool connects_lazily();
SHARDWRIGHT_EMULATOR_API void set_connects_lazily(bool lazily);

/// Keeps the next failure off the standard error stream. It must still be taken.
SHARDWRIGHT_EMULATOR_API void expect_failure();

/// The message of the first failure that has not been taken; empty if there is none.
SHARDWRIGHT_EMULATOR_API std::string failure();

/// Claims the failure and returns its message. A failure that nobody takes makes the process exit with 70.
///
/// @post If there was one, the sticky error is gone, and so is all work that had not run, on every device.
///       Memory, streams and events stay valid.
SHARDWRIGHT_EMULATOR_API std::string take_failure();

/// Makes ncclCommGetAsyncError report the ncclResult_t `result` for this rank, as a broken link would.
/// The rank's unfinished work stays stuck until ncclCommAbort. Not a failure.
SHARDWRIGHT_EMULATOR_API void inject_async_error(ncclComm* communicator, int result);

/// After `successes` more, the calling thread's next device or pinned allocation returns
/// cudaErrorMemoryAllocation. Not a failure.
SHARDWRIGHT_EMULATOR_API void fail_next_allocation(int successes = 0);

/// After `successes` more, the calling thread's next kernel launch returns cudaErrorLaunchOutOfResources.
/// Not a failure.
SHARDWRIGHT_EMULATOR_API void fail_next_launch(int successes = 0);

#ifndef SHARDWRIGHT_EMULATOR_BUILD
/// Whether this program is linked with the emulator rather than with the real libraries.
inline bool present() { return &counters != nullptr; }
#endif

}  // namespace shardwright::emulator
