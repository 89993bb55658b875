// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwright::emulator {

/// Fills memory that nothing has written yet.
inline constexpr int poison_byte = 0xCD;

/// The owner of pinned host memory.
inline constexpr int host_owner = -1;

/// A device allocation has addresses that the host cannot touch, and keeps its bytes elsewhere.
/// A pinned allocation's address is that of its bytes.
struct Allocation {
  std::uint64_t address = 0;
  std::size_t size = 0;
  std::byte* bytes = nullptr;
  int owner = host_owner;
  /// Of a mapping that cudaIpcOpenMemHandle made: the original's address, and the one device that may use it.
  std::uint64_t original = address;
  int importer = -1;

  [[nodiscard]] bool holds(std::uint64_t first, std::size_t count) const {
    return first - address < size && count <= size - (first - address);
  }
};

inline std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

/// Returns `size` poisoned bytes. Device addresses are never reused and have wide gaps between them.
/// @throws Refusal if `owner` is out of memory.
const Allocation& allocate(std::size_t size, int owner);
void release(const Allocation& allocation);
/// The same bytes at a new address.
const Allocation& import_allocation(const Allocation& allocation, int device);
bool is_imported(const Allocation& allocation);
std::size_t allocated_bytes(int device);

/// The allocation that `address` lies in, or null.
const Allocation* find_allocation(std::uint64_t address);

/// Whether `address` is, was or could be device memory.
bool is_device_address(std::uint64_t address);

/// Who wants to touch memory.
enum class Accessor {
  kernel,      ///< reaches its own device's memory, that of enabled peers, and pinned memory
  collective,  ///< reaches its own device's memory
  copy,        ///< reaches every allocation
};

/// The allocation that holds all of `[address, address + size)`.
/// @throws Failure that says what is wrong with the range.
const Allocation& checked_allocation(std::uint64_t address, std::size_t size, Accessor accessor, int device);

/// As `checked_allocation`, but returns the bytes; null for an empty range.
std::byte* checked_bytes(const void* pointer, std::size_t size, Accessor accessor, int device);

inline bool overlap(const void* first, std::size_t first_size, const void* second, std::size_t second_size) {
  return first_size != 0 && second_size != 0 && address_of(first) < address_of(second) + second_size &&
         address_of(second) < address_of(first) + first_size;
}

}  // namespace shardwright::emulator
