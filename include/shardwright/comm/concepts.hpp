// SPDX-License-Identifier: MIT
// What a back end is, and what it is given for one call.
#pragma once

#include <chrono>
#include <concepts>
#include <span>
#include <string>

#include "shardwright/core/job.hpp"
#include "shardwright/core/reduction.hpp"
#include "shardwright/core/task.hpp"

namespace shardwright {

/// A device mesh's settings. Calls take them when they are prepared.
struct Options {
  /// How long a rank waits for a peer before it throws TimeoutError.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// The workspace through which a staged back end streams a large move. The same on every rank.
  std::int64_t staging_bytes = std::int64_t{64} << 20;
  /// If false, a prepared call allocates no workspace, and each call must bring `workspace_bytes()` of it.
  bool own_workspace = true;
  /// If false, a round that is a standard collective goes through sends and receives like any other, and not
  /// to the engine's own. The same on every rank.
  bool native_collectives = true;
};

namespace detail {

inline void check_options(const Options& options) {
  if (options.timeout.count() <= 0 || options.staging_bytes <= 0)
    fail<UsageError>({"Options: timeout and staging_bytes must be above 0."});
}

/// What ranks must agree on before anything is written.
struct Signature {
  std::string call;  ///< the operation with all its values, and the element type
  Dims shape;

  friend bool operator==(const Signature&, const Signature&) = default;
};

inline std::string to_text(const Signature& signature) {
  return text({signature.call, ", shape ", signature.shape});
}

inline constexpr const char* same_calls = " Every rank must make the same calls in the same order.";

inline std::string mismatch_text(int rank, const std::string& call, int peer, const std::string& peer_call) {
  return text({"ranks disagree: rank ", rank, " calls ", call, ", but rank ", peer, " calls ", peer_call, ".",
               same_calls});
}

inline std::string skipped_text(int rank, const std::string& call, int ahead) {
  return text({"ranks disagree: rank ", rank, " calls ", call, ", but rank ", ahead,
               " is a call ahead: it refused its arguments, or made a call that needs no peers.",
               same_calls});
}

inline std::string count_mismatch_text(int sender, Index sent, int receiver, Index expected,
                                       const char* unit) {
  return text({"ranks disagree: rank ", sender, " sends ", sent, " ", unit, " to rank ", receiver,
               ", which expects ", expected, ". Exchange the counts first."});
}

/// One rank's memory for one call. All of it but `ranges` is in the back end's address space.
struct Arguments {
  Buffer buffer[2];  ///< the input and the output
  std::byte* workspace = nullptr;
  const RowRange* ranges = nullptr;
  const Index* rows[2] = {};  ///< the buffers' index arrays

  friend bool operator==(const Arguments&, const Arguments&) = default;
};

/// A region's box in a call that has `arguments`.
inline Box box_in(const Schedule& schedule, const Region& region, const Arguments& arguments) {
  Box box = schedule.box(region);
  if (region.rows.range >= 0)
    box.at[0] =
        interval(arguments.ranges[region.rows.range].first, arguments.ranges[region.rows.range].count);
  return box;
}

/// `box` is a part of the region's.
[[gnu::noinline]] inline Operand operand_in(const Schedule& schedule, const Region& region, const Box& box,
                                            const Arguments& arguments, Index width) {
  if (region.buffer < first_scratch_buffer)
    return operand_of(arguments.buffer[region.buffer], box, width,
                      region.rows.indexed ? arguments.rows[region.buffer] : nullptr);
  const Scratch& scratch = schedule.scratch[region.buffer - first_scratch_buffer];
  return operand_of(
      {arguments.workspace + scratch.offset * width, scratch.extents, scratch.extents.dense_strides()}, box,
      width);
}

inline Operand operand_in(const Schedule& schedule, const Region& region, const Arguments& arguments,
                          Index width) {
  return operand_in(schedule, region, box_in(schedule, region, arguments), arguments, width);
}

/// What an execution is made for, beyond its first schedule.
struct Capacity {
  Index width = 1;           ///< of an element, in bytes
  Index later_elements = 0;  ///< if schedules for other shapes may follow: the largest tensor's elements
};

/// One rank's handle on a group of ranks. Copies share the group.
///
/// Its `Execution` runs one schedule at a time and allocates only when it is made or loaded. A back end gets
/// one by naming DirectExecution or StagedExecution and giving that executor what its header asks for.
///
/// Token ops also need `perform(task, stream)`; see core/task.hpp. They use these where they exist: the
/// execution's `reach`, `one_address_space` if that always succeeds, `scratch_bytes(task)`,
/// `captures(stream)`, and a `download` that waits for one stream.
template <class B>
concept Backend = requires(const B backend, typename B::Execution execution, typename B::Stream stream,
                           const Schedule schedule, const Signature signature, const Arguments arguments,
                           std::span<const int> members, Batch batch, std::byte* bytes, Index count) {
  { backend.rank() } -> std::same_as<int>;
  { backend.size() } -> std::same_as<int>;
  // The group of `members`, in that order. Collective: the ranks of this group name disjoint subsets.
  { backend.subset(members, Options{}) } -> std::same_as<B>;
  // Raises whatever has gone wrong on the group.
  backend.check();
  // This rank refused a collective call that its peers may be making.
  { backend.skip_call() } noexcept;

  // Bytes, their alignment, and whether to zero them.
  { backend.allocate(count, count, true) } -> std::same_as<typename B::Memory>;
  { backend.allocate(count, count, true).data() } -> std::same_as<std::byte*>;
  // Between its memory and the host's; complete on return.
  backend.upload(bytes, bytes, count);
  backend.download(bytes, bytes, count);
  { backend.default_stream() } -> std::same_as<typename B::Stream>;
  backend.template launch<Arithmetic<char>>(batch, stream);

  requires std::constructible_from<typename B::Execution, B, Options, Capacity>;
  // The schedule outlives its use; the execution takes memory from the schedule's arena.
  execution.load(schedule);
  execution.unload();
  // For the calls that are started from now on.
  execution.set_timeout(std::chrono::milliseconds());
  { execution.workspace_bytes() } -> std::same_as<Index>;
  // Ordered with the caller's work, as the back end defines it.
  execution.template run<Arithmetic<char>>(signature, arguments, stream);
  execution.template start<Arithmetic<char>>(signature, arguments, stream);
  execution.template wait<Arithmetic<char>>();
  // In place of `wait`: afterwards no peer touches the call's buffers. If unwinding, it does not wait for
  // peers.
  { execution.template drop<Arithmetic<char>>(true) } noexcept;
};

}  // namespace detail
}  // namespace shardwright
