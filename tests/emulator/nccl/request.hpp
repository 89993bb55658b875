// SPDX-License-Identifier: MIT
#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace shardwright::emulator {

/// One rank's call of a communication function.
struct Request {
  enum class Kind : std::uint8_t {
    send,
    receive,
    all_gather,
    reduce_scatter,
    all_reduce,
    broadcast,
    all_to_all
  };

  Kind kind = Kind::send;
  const void* source = nullptr;
  void* target = nullptr;
  /// As the NCCL function takes it: for those that scatter or gather, the elements of one rank's part.
  std::size_t count = 0;
  ncclDataType_t type = ncclInt8;
  ncclRedOp_t reduction = ncclSum;
  /// The other rank, or the root.
  int peer = 0;

  [[nodiscard]] bool is_collective() const { return kind > Kind::receive; }
  [[nodiscard]] bool reduces() const { return kind == Kind::reduce_scatter || kind == Kind::all_reduce; }
  [[nodiscard]] std::size_t part_bytes() const;
  /// What `rank` of `ranks` reads and writes.
  [[nodiscard]] std::size_t source_bytes(int rank, int ranks) const;
  [[nodiscard]] std::size_t target_bytes(int ranks) const;
  /// Such as "ncclSend(4 x float32, peer 1)".
  [[nodiscard]] std::string describe() const;
};

std::size_t element_bytes(ncclDataType_t type);

/// The host's view of a request's buffers.
struct Buffers {
  const std::byte* source;
  std::byte* target;
};

/// @throws Failure unless both buffers lie in allocations of `device` and, for a reduction, are aligned.
Buffers checked_buffers(const Request& request, int rank, int ranks, int device);

/// @throws Failure if one of the requests, which run at the same time, writes what any of them reads or
/// writes,
///         other than in one of NCCL's in-place forms.
void check_overlap(const std::vector<Request>& requests, int rank, int ranks);

}  // namespace shardwright::emulator
