// SPDX-License-Identifier: MIT
#include "nccl/collectives.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

namespace shardwright::emulator {
namespace {

using Kind = Request::Kind;

/// Each step rounds to the element type, as NCCL's kernels do.
template <class T>
T combine(ncclRedOp_t reduction, T first, T second) {
  if constexpr (std::is_integral_v<T>) {
    if (reduction == ncclMax) return std::max(first, second);
    if (reduction == ncclMin) return std::min(first, second);
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here.
    const auto left = static_cast<std::uint64_t>(first), right = static_cast<std::uint64_t>(second);
    return static_cast<T>(reduction == ncclProd ? left * right : left + right);
  } else {
    using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
    const auto left = static_cast<Wide>(first);
    const auto right = static_cast<Wide>(second);
    if (reduction == ncclMax) return T(std::fmax(left, right));
    if (reduction == ncclMin) return T(std::fmin(left, right));
    return T(reduction == ncclProd ? left * right : left + right);
  }
}

template <class T>
void reduce_as(ncclRedOp_t reduction, const std::vector<Buffers>& ranks, std::size_t count,
               std::byte* result) {
  const std::size_t size = ranks.size();
  const auto contribution = [&](std::size_t rank, std::size_t index) {
    T value;
    std::memcpy(static_cast<void*>(&value), ranks[rank].source + index * sizeof(T), sizeof(T));
    if constexpr (!std::is_integral_v<T>) {
      using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
      if (reduction == ncclAvg)
        return combine(ncclProd, value, T(static_cast<Wide>(1.0 / static_cast<double>(size))));
    }
    return value;
  };
  for (std::size_t index = 0; index < count; ++index) {
    // Down a ring from a start that moves with the element. Rank 1 is passed over as a start: 1, 0, 2 would
    // give the bits of rank order on three ranks.
    const std::size_t start = size <= 2 ? size - 1 : (size - index % (size - 1)) % size;
    T value = contribution(start, index);
    for (std::size_t step = 1; step < size; ++step) {
      value = combine(reduction, value, contribution((start + size - step) % size, index));
    }
    if constexpr (std::is_integral_v<T>) {
      using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
      if (reduction == ncclAvg) value = static_cast<T>(value / static_cast<Wide>(size));
    }
    std::memcpy(result + index * sizeof(T), &value, sizeof(T));
  }
}

std::vector<std::byte> reduce(const Request& request, const std::vector<Buffers>& ranks, std::size_t count) {
  // In the order of ncclDataType_t.
  constexpr std::array reducers{reduce_as<std::int8_t>,   reduce_as<std::uint8_t>,  reduce_as<std::int32_t>,
                                reduce_as<std::uint32_t>, reduce_as<std::int64_t>,  reduce_as<std::uint64_t>,
                                reduce_as<__half>,        reduce_as<float>,         reduce_as<double>,
                                reduce_as<__nv_bfloat16>, reduce_as<__nv_fp8_e4m3>, reduce_as<__nv_fp8_e5m2>};
  std::vector<std::byte> result(count * element_bytes(request.type));
  reducers.at(request.type)(request.reduction, ranks, count, result.data());
  return result;
}

/// How much of a one-rank floating-point ncclAvg NCCL 2.28 writes. It gives each block the count divided by
/// the blocks, rounded down and only then up to 16 bytes, so a remainder can be left to no block at all.
std::size_t bytes_averaged_on_one_rank(const Request& request) {
  constexpr std::size_t bytes_per_block = 16'384;
  constexpr std::size_t most_blocks = 32;
  constexpr std::size_t pack_bytes = 16;
  const std::size_t blocks =
      std::min(most_blocks, (request.part_bytes() + bytes_per_block - 1) / bytes_per_block);
  const std::size_t share = request.count / blocks * element_bytes(request.type);
  return std::min(request.part_bytes(), blocks * ((share + pack_bytes - 1) / pack_bytes * pack_bytes));
}

}  // namespace

void perform_collective(const Request& request, const std::vector<Buffers>& ranks) {
  const std::size_t part = request.part_bytes();
  if (request.reduces() && ranks.size() == 1) {
    const bool faulty = request.reduction == ncclAvg && request.type >= ncclFloat16;
    std::memmove(ranks[0].target, ranks[0].source, faulty ? bytes_averaged_on_one_rank(request) : part);
    return;
  }
  const bool scatters = request.kind == Kind::reduce_scatter || request.kind == Kind::all_to_all;
  std::vector<std::byte> reduced;
  if (request.reduces()) reduced = reduce(request, ranks, request.count * (scatters ? ranks.size() : 1));

  for (std::size_t to = 0; to < ranks.size(); ++to) {
    const std::size_t offset = scatters ? to * part : 0;
    if (request.reduces()) {
      std::memcpy(ranks[to].target, reduced.data() + offset, part);
    } else if (request.kind == Kind::broadcast) {
      std::memmove(ranks[to].target, ranks[static_cast<std::size_t>(request.peer)].source, part);
    } else {
      for (std::size_t from = 0; from < ranks.size(); ++from) {
        std::memmove(ranks[to].target + from * part, ranks[from].source + offset, part);
      }
    }
  }
}

}  // namespace shardwright::emulator
