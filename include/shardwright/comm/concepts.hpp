// SPDX-License-Identifier: MIT
// What a back end supplies. Each executor's header has the further concept that it asks for: PeerMemory,
// StreamChannel with NativeCollectives, or PolledLinks.
#pragma once

#include "shardwright/comm/arguments.hpp"
#include "shardwright/comm/deadline.hpp"
#include "shardwright/comm/progress.hpp"
#include "shardwright/comm/signature.hpp"

namespace shardwright::detail {

/// Runs one schedule at a time, and allocates only when it is made or loaded.
template <class E, class B>
concept Executor = requires(E execution, typename B::Stream stream, const Schedule schedule,
                            const Signature signature, const Arguments arguments, Index later_elements) {
  requires std::constructible_from<E, B, Options>;
  // The schedule outlives its use; the execution takes memory from the schedule's arena.
  execution.load(schedule);
  execution.unload();
  // For the calls that are started from now on.
  execution.set_timeout(Timeout());
  // Enough, too, for schedules of the same move for tensors of up to so many elements.
  { execution.workspace_bytes(later_elements) } -> std::same_as<Index>;
  execution.template start<Arithmetic<char>>(signature, arguments, stream);
  execution.template wait<Arithmetic<char>>();
  // Whether `wait` would return at once. It does what needs no waiting, and raises as `wait` does.
  { execution.template test<Arithmetic<char>>() } -> std::same_as<bool>;
  // In place of `wait`: the later work of `stream` follows the call.
  execution.template order<Arithmetic<char>>(stream);
  // In place of `wait`: afterwards no peer touches the call's buffers. If unwinding, it waits for no peer.
  { execution.template drop<Arithmetic<char>>(true) } noexcept;
};

/// One rank's handle on a group of ranks. Copies share the group.
template <class B>
concept Backend = requires(const B backend, typename B::Stream stream, std::span<const int> members,
                           Batch batch, std::byte* bytes, Index count, MoveRows task) {
  requires Executor<typename B::Execution, B>;
  { backend.rank() } -> std::same_as<int>;
  { backend.size() } -> std::same_as<int>;
  // The group of `members`, in that order. Collective: the ranks of this group name disjoint subsets.
  { backend.subset(members, Options{}) } -> std::same_as<B>;
  // The group of a sender and a receiver, of which this rank is one. It waits for nobody. Its calls run on a
  // PairExecution, which is an Executor whose `start` never waits for the peer.
  { backend.pair(0, 1).rank() } -> std::same_as<int>;
  typename B::PairExecution;
  // Raise whatever has gone wrong on the group, and the bad data that a kernel has met.
  backend.check();
  backend.check_data();
  // This rank refused a collective call that its peers may be making.
  { backend.skip_call() } noexcept;
  // The rank's progress thread, or null. It has one from the first `need_progress` on, if its calls need the
  // host.
  { backend.progress() } -> std::same_as<ProgressThread*>;
  backend.need_progress();

  // For each rank, a number that those of one host share. It may be empty unless the back end `spans_hosts`.
  { backend.hosts() } -> std::same_as<List<int>>;
  { B::spans_hosts } -> std::convertible_to<bool>;
  // Whether the direct executor may run the group's calls, on host memory; and whether it always does.
  { backend.has_peer_memory() } -> std::same_as<bool>;
  { B::one_address_space } -> std::convertible_to<bool>;
  // Whether the kernels of the group's calls may address other ranks' device memory; and whether they do.
  // Such an Execution can also `start_task`; see backend/peer/execution.cuh.
  { B::has_peer_kernels } -> std::convertible_to<bool>;
  { backend.uses_peer_kernels() } -> std::same_as<bool>;
  // The GPU that has its memory, or -1.
  { backend.cuda_device() } -> std::same_as<int>;

  // Bytes, their alignment, and whether to zero them.
  { backend.allocate(count, count, true) } -> std::same_as<typename B::Memory>;
  { backend.allocate(count, count, true).data() } -> std::same_as<std::byte*>;
  // Whether a mesh keeps plans and freed memory; see comm/cache.hpp. It then has `has_failed()`, and its
  // Memory has `is_first_choice()`, which is false if it had to make do with a slower kind.
  { B::caches } -> std::convertible_to<bool>;
  // Between its memory and the host's; complete on return. The last waits for one stream alone.
  backend.upload(bytes, bytes, count);
  backend.download(bytes, bytes, count);
  backend.download_after(stream, Timeout(), bytes, bytes, count);

  { backend.default_stream() } -> std::same_as<typename B::Stream>;
  { B::stream_ordered } -> std::convertible_to<bool>;  // true if a blocking call need not wait
  { backend.captures(stream) } -> std::same_as<bool>;
  backend.template launch<Arithmetic<char>>(batch, stream);
  // See core/task.hpp.
  backend.perform(task, stream);
  { backend.scratch_bytes(task) } -> std::same_as<Index>;
};

/// The members of a Backend that most have no use for.
struct BackendDefaults {
  static constexpr bool spans_hosts = false;
  static constexpr bool one_address_space = false;
  static constexpr bool stream_ordered = false;
  static constexpr bool has_collectives = false;
  static constexpr bool has_peer_kernels = false;
  static constexpr bool caches = false;

  static void check_data() {}
  static ProgressThread* progress() { return nullptr; }
  static void need_progress() {}
  static List<int> hosts() { return {}; }
  static bool has_peer_memory() { return false; }
  static bool uses_peer_kernels() { return false; }
  static int cuda_device() { return -1; }
  static bool captures(const auto&) { return false; }
  static Index scratch_bytes(const auto&) { return 0; }
};

/// The same for one whose work is done on the calling thread, at once.
struct HostBackend : BackendDefaults {
  struct Stream {};
  static constexpr bool caches = true;

  static Stream default_stream() { return {}; }
  static void upload(std::byte* to, const std::byte* from, Index bytes) {
    std::memcpy(to, from, static_cast<std::size_t>(bytes));
  }
  static void download(std::byte* to, const std::byte* from, Index bytes) { upload(to, from, bytes); }
  static void download_after(Stream, Timeout, std::byte* to, const std::byte* from, Index bytes) {
    upload(to, from, bytes);
  }
};

}  // namespace shardwright::detail
