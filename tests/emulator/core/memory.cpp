// SPDX-License-Identifier: MIT
#include "core/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "core/failure.hpp"
#include "core/limits.hpp"
#include "core/state.hpp"
#include "races/shadow.hpp"

namespace shardwright::emulator {
namespace {

constexpr std::size_t alignment = 256;
constexpr std::size_t gap_bytes = 32'768;

struct Heap {
  // Device addresses come from a range with no access rights, so the host faults on them at no cost.
  Heap() {
    // Sanitizers leave less address space; take what there is.
    for (std::size_t size = std::size_t{1} << 42; size >= limits::memory_bytes; size /= 2) {
      void* range = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (range == MAP_FAILED) continue;
      begin = address_of(range);
      next = begin + gap_bytes;
      end = begin + size;
      return;
    }
    throw Failure("cannot reserve address space for device memory", cudaErrorInitializationError);
  }

  std::uint64_t begin = 0;
  std::uint64_t next = 0;
  std::uint64_t end = 0;
  std::map<std::uint64_t, Allocation> allocations;
  std::array<std::size_t, limits::device_count> used_bytes{};
};

Heap& heap() { return immortal<Heap>(); }

const Allocation* last_allocation_at_or_below(std::uint64_t address) {
  const auto above = heap().allocations.upper_bound(address);
  return above == heap().allocations.begin() ? nullptr : &std::prev(above)->second;
}

std::string why_not_held(std::uint64_t address, const Allocation* below) {
  if (below != nullptr) {
    const std::size_t reach = below->size + (below->owner == host_owner ? alignment : gap_bytes / 2);
    if (address - below->address < reach) {
      return text("out of bounds, at offset ", address - below->address, " of an allocation of ", below->size,
                  " bytes");
    }
  }
  if (is_device_address(address)) return "freed memory, or out of bounds of every allocation";
  return address < gap_bytes ? "a null pointer" : "a host pointer";
}

}  // namespace

const Allocation& allocate(std::size_t size, int owner) {
  Heap& all = heap();
  const bool pinned = owner == host_owner;
  refuse_unless(size <= limits::memory_bytes - (pinned ? 0 : allocated_bytes(owner)),
                cudaErrorMemoryAllocation);
  const std::size_t padded = (size + alignment - 1) / alignment * alignment;
  if (!pinned && padded + gap_bytes > all.end - all.next) {
    throw Failure("the emulator has used up its device addresses", cudaErrorMemoryAllocation);
  }
  void* bytes = nullptr;
  refuse_unless(posix_memalign(&bytes, pinned ? alignment : alignof(std::max_align_t), size) == 0,
                cudaErrorMemoryAllocation);
  std::memset(bytes, poison_byte, size);
  const std::uint64_t address = pinned ? address_of(bytes) : all.next;
  if (!pinned) {
    all.next += padded + gap_bytes;
    all.used_bytes.at(owner) += size;
  }
  return all.allocations[address] = {address, size, static_cast<std::byte*>(bytes), owner};
}

const Allocation& import_allocation(const Allocation& allocation, int device) {
  Heap& all = heap();
  const std::uint64_t address =
      std::exchange(all.next, all.next + (allocation.size / alignment + 1) * alignment + gap_bytes);
  return all.allocations[address] = {address,          allocation.size,    allocation.bytes,
                                     allocation.owner, allocation.address, device};
}

bool is_imported(const Allocation& allocation) {
  return std::ranges::any_of(heap().allocations, [&](const auto& other) {
    return other.second.importer >= 0 && other.second.original == allocation.address;
  });
}

void release(const Allocation& allocation) {
  if (allocation.importer >= 0) return void(heap().allocations.erase(std::uint64_t{allocation.address}));
  if (allocation.owner != host_owner) heap().used_bytes.at(allocation.owner) -= allocation.size;
  std::free(allocation.bytes);
  forget_accesses(allocation.address, allocation.size);
  const std::uint64_t address = allocation.address;
  heap().allocations.erase(address);
}

std::size_t allocated_bytes(int device) { return heap().used_bytes.at(device); }

const Allocation* find_allocation(std::uint64_t address) {
  const Allocation* below = last_allocation_at_or_below(address);
  return below != nullptr && below->holds(address, 1) ? below : nullptr;
}

bool is_device_address(std::uint64_t address) { return address >= heap().begin && address < heap().end; }

const Allocation& checked_allocation(std::uint64_t address, std::size_t size, Accessor accessor, int device) {
  const auto bad_access = [&](const std::string& reason) {
    return Failure(text("bad access to ", size, " bytes at ", hexadecimal(address), ": ", reason),
                   cudaErrorIllegalAddress);
  };
  const Allocation* allocation = last_allocation_at_or_below(address);
  if (allocation == nullptr || !allocation->holds(address, size)) {
    throw bad_access(why_not_held(address, allocation));
  }
  if (allocation->owner == host_owner) {
    if (accessor == Accessor::collective) throw bad_access("a host pointer (pinned)");
  } else if (allocation->importer >= 0) {
    if (allocation->importer != device)
      throw bad_access(text("a mapping of device ", allocation->importer, " used on device ", device));
  } else if (allocation->owner != device && accessor != Accessor::copy &&
             !(accessor == Accessor::kernel && state().peer_access.contains({device, allocation->owner}))) {
    throw bad_access(text("memory of device ", allocation->owner, " used on device ", device));
  }
  return *allocation;
}

std::byte* checked_bytes(const void* pointer, std::size_t size, Accessor accessor, int device) {
  if (size == 0) return nullptr;
  const Allocation& allocation = checked_allocation(address_of(pointer), size, accessor, device);
  return allocation.bytes + (address_of(pointer) - allocation.address);
}

}  // namespace shardwright::emulator
