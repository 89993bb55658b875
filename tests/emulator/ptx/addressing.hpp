// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/failure.hpp"
#include "core/memory.hpp"
#include "ptx/thread.hpp"
#include "races/block_order.hpp"

/// Turns the addresses of a thread into checked host pointers.
namespace shardwright::emulator {

// A generic address of shared, local or parameter memory has the space in its top bits, which no host address
// has.
inline constexpr int window_shift = 60;

constexpr std::uint64_t window_of(Space space) {
  return space == Space::global ? 0 : static_cast<std::uint64_t>(space) << window_shift;
}

inline Space space_of(std::uint64_t generic_address) {
  for (const Space space : {Space::shared, Space::local, Space::parameter}) {
    if (generic_address >> window_shift == static_cast<std::uint64_t>(space)) return space;
  }
  return Space::global;
}

[[noreturn, gnu::noinline]] inline void fail_access(const char* reason, std::uint64_t address, unsigned size,
                                                    cudaError_t code = cudaErrorIllegalAddress) {
  throw Failure(text("bad access to ", size, " bytes at ", hexadecimal(address), ": ", reason), code);
}

/// @throws Failure unless the `size` bytes are aligned to `size` and lie in one variable or allocation that
/// the
///         thread may use.
template <Space space>
inline std::byte* locate(const Instruction* self, Thread& thread, std::uint64_t address, unsigned size,
                         bool writes) {
  if constexpr (space == Space::generic) {
    const Space actual = space_of(address);
    const std::uint64_t offset = address - window_of(actual);
    switch (actual) {
      case Space::shared: return locate<Space::shared>(self, thread, offset, size, writes);
      case Space::local: return locate<Space::local>(self, thread, offset, size, writes);
      case Space::parameter: return locate<Space::parameter>(self, thread, offset, size, writes);
      default: return locate<Space::global>(self, thread, offset, size, writes);
    }
  } else {
    Grid& grid = *thread.grid;
    if ((address & (size - 1)) != 0) fail_access("misaligned", address, size, cudaErrorMisalignedAddress);
    const auto record = [&](std::uint64_t where) {
      if (thread.order == nullptr) return;
      const auto position = static_cast<std::size_t>(self - grid.kernel.code.data());
      thread.order->access(thread.index, position, space, where, size, writes);
    };
    if constexpr (space == Space::global) {
      Allocation& recent =
          grid.recent_allocations[address_of(self) / sizeof(Instruction) % grid.recent_allocations.size()];
      if (!recent.holds(address, size))
        recent = checked_allocation(address, size, Accessor::kernel, grid.launch.device);
      record(recent.original + (address - recent.address));
      return recent.bytes + (address - recent.address);
    } else if constexpr (space == Space::shared) {
      // A shared address may come from a 32-bit register.
      const auto offset = static_cast<std::uint32_t>(address);
      if (!grid.shared.holds(offset, size))
        fail_access("out of bounds of every shared variable", offset, size);
      record(offset);
      return thread.shared + offset;
    } else if constexpr (space == Space::local) {
      if (!grid.kernel.local.holds(address, size))
        fail_access("out of bounds of local memory", address, size);
      return thread.local + address;
    } else {
      if (!grid.kernel.parameters.holds(address, size))
        fail_access("out of bounds of every parameter", address, size);
      if (writes) fail_access("a kernel parameter is read-only", address, size);
      return const_cast<std::byte*>(grid.launch.parameters.data()) + address;
    }
  }
}

}  // namespace shardwright::emulator
