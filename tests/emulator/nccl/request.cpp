// SPDX-License-Identifier: MIT
#include "nccl/request.hpp"

#include <algorithm>
#include <array>

#include "core/failure.hpp"
#include "core/memory.hpp"

namespace shardwright::emulator {
namespace {

using Kind = Request::Kind;

struct ElementType {
  const char* name;
  std::size_t bytes;
};

// In the order of ncclDataType_t.
constexpr std::array<ElementType, ncclNumTypes> element_types{{{"int8", 1},
                                                               {"uint8", 1},
                                                               {"int32", 4},
                                                               {"uint32", 4},
                                                               {"int64", 8},
                                                               {"uint64", 8},
                                                               {"float16", 2},
                                                               {"float32", 4},
                                                               {"float64", 8},
                                                               {"bfloat16", 2},
                                                               {"float8e4m3", 1},
                                                               {"float8e5m2", 1}}};

bool is_in_place(const Request& request, int rank) {
  const std::uint64_t source = address_of(request.source);
  const std::uint64_t target = address_of(request.target);
  const std::size_t own_part = static_cast<std::size_t>(rank) * request.part_bytes();
  switch (request.kind) {
    case Kind::all_reduce:
    case Kind::broadcast: return source == target;
    case Kind::all_gather: return source == target + own_part;
    case Kind::reduce_scatter: return target == source + own_part;
    default: return false;
  }
}

struct Access {
  std::uint64_t begin;
  std::uint64_t end;
  bool writes;
  const Request* request;
};

}  // namespace

std::size_t element_bytes(ncclDataType_t type) { return element_types.at(type).bytes; }

std::size_t Request::part_bytes() const { return count * element_bytes(type); }

std::size_t Request::source_bytes(int rank, int ranks) const {
  if (kind == Kind::receive || (kind == Kind::broadcast && rank != peer)) return 0;
  return part_bytes() *
         static_cast<std::size_t>(kind == Kind::reduce_scatter || kind == Kind::all_to_all ? ranks : 1);
}

std::size_t Request::target_bytes(int ranks) const {
  if (kind == Kind::send) return 0;
  return part_bytes() *
         static_cast<std::size_t>(kind == Kind::all_gather || kind == Kind::all_to_all ? ranks : 1);
}

std::string Request::describe() const {
  constexpr std::array functions{"ncclSend",      "ncclRecv",      "ncclAllGather", "ncclReduceScatter",
                                 "ncclAllReduce", "ncclBroadcast", "ncclAlltoAll"};
  constexpr std::array reductions{"sum", "prod", "max", "min", "avg"};
  std::string result =
      text(functions.at(static_cast<std::size_t>(kind)), "(", count, " x ", element_types.at(type).name);
  if (reduces()) result += text(", ", reductions.at(reduction));
  if (!is_collective()) result += text(", peer ", peer);
  if (kind == Kind::broadcast) result += text(", root ", peer);
  return result + ")";
}

Buffers checked_buffers(const Request& request, int rank, int ranks, int device) {
  const auto bytes = [&](const void* pointer, std::size_t size) {
    if (request.reduces() && address_of(pointer) % element_bytes(request.type) != 0) {
      throw Failure("a misaligned buffer", cudaErrorMisalignedAddress);
    }
    return checked_bytes(pointer, size, Accessor::collective, device);
  };
  try {
    return {bytes(request.source, request.source_bytes(rank, ranks)),
            bytes(request.target, request.target_bytes(ranks))};
  } catch (const Failure& failure) {
    throw Failure(text(request.describe(), " on rank ", rank, ": ", failure.what()), failure.code);
  }
}

void check_overlap(const std::vector<Request>& requests, int rank, int ranks) {
  std::vector<Access> accesses;
  for (const Request& request : requests) {
    const Access read{address_of(request.source),
                      address_of(request.source) + request.source_bytes(rank, ranks), false, &request};
    const Access write{address_of(request.target), address_of(request.target) + request.target_bytes(ranks),
                       true, &request};
    if (is_in_place(request, rank)) {
      accesses.push_back({std::min(read.begin, write.begin), std::max(read.end, write.end), true, &request});
    } else {
      accesses.insert(accesses.end(), {read, write});
    }
  }
  std::erase_if(accesses, [](const Access& access) { return access.begin == access.end; });
  std::ranges::sort(accesses, {}, &Access::begin);

  // Of the accesses so far, those that reach furthest.
  Access any{};
  Access written{};
  for (const Access& access : accesses) {
    if (const Access& rival = access.writes ? any : written; access.begin < rival.end) {
      const std::string other = rival.request == access.request
                                    ? " overlap, but not in its in-place form"
                                    : " overlap those of " + rival.request->describe();
      throw Failure(text("on rank ", rank, ", the buffers of ", access.request->describe(), other),
                    cudaErrorInvalidValue);
    }
    if (access.end > any.end) any = access;
    if (access.writes && access.end > written.end) written = access;
  }
}

}  // namespace shardwright::emulator
