// SPDX-License-Identifier: MIT
#include "ptx/profiler.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <span>

#include "ptx/addressing.hpp"

namespace shardwright::emulator {
namespace {

constexpr unsigned sector_bytes = 32;
constexpr unsigned banks = 32;

std::uint64_t flatten(const std::uint64_t* index, const Extents& extents) {
  return (index[2] * extents[1] + index[1]) * extents[0] + index[0];
}

/// How many different blocks of `size` bytes the addresses are in.
std::size_t count_blocks(const std::map<unsigned, std::uint64_t>& addresses, unsigned size) {
  std::set<std::uint64_t> blocks;
  for (const auto& [lane, address] : addresses) blocks.insert(address / size);
  return blocks.size();
}

/// How many different addresses are in another device's memory.
std::size_t count_peers(const std::map<unsigned, std::uint64_t>& addresses, int device) {
  std::set<std::uint64_t> found;
  for (const auto& [lane, address] : addresses) {
    const Allocation* allocation = find_allocation(address);
    if (allocation != nullptr && allocation->owner != host_owner && allocation->owner != device)
      found.insert(address);
  }
  return found.size();
}

/// Accesses of 8 bytes are served half a warp at a time, and those of 16 a quarter.
std::size_t count_conflicts(const std::map<unsigned, std::uint64_t>& addresses, unsigned bytes) {
  const unsigned words = std::max(bytes / 4, 1U);
  std::map<unsigned, std::array<std::set<std::uint64_t>, banks>> parts;
  for (const auto& [lane, address] : addresses) {
    for (std::uint64_t word = address / 4; word < address / 4 + words; ++word)
      parts[lane * words / banks].at(word % banks).insert(word);
  }
  std::size_t conflicts = 0;
  for (const auto& [part, wanted] : parts)
    conflicts += std::ranges::max(wanted, {}, &std::set<std::uint64_t>::size).size() - 1;
  return conflicts;
}

}  // namespace

Profiler::Profiler(const Launch& launch) : launch_(launch), watched_(*launch.kernel) {
  for (Instruction& instruction : watched_.code) instruction.execute = observe;
}

const Instruction* Profiler::observe(const Instruction* self, Registers registers, Thread& thread) {
  Profiler& profiler = *thread.grid->profiler;
  const auto position = static_cast<std::size_t>(self - profiler.watched_.code.data());
  profiler.note(position, registers);
  return profiler.launch_.kernel->code[position].execute(self, registers, thread);
}

void Profiler::Watch::wait() {
  awaited.clear();
  bytes += pending;
  squares += pending * pending;
  pending = 0;
}

void Profiler::note(std::size_t position, const std::uint64_t* registers) {
  const Instruction& instruction = watched_.code[position];
  const Origin& origin = watched_.origins[position];
  if (origin.leads) ++instructions_;
  const std::uint64_t block = flatten(registers + slots::block_index, launch_.grid);
  const auto thread = static_cast<unsigned>(flatten(registers + slots::thread_index, launch_.block));
  Watch& watch = watches_[block * launch_.threads() + thread];

  const bool loads = origin.opcode.starts_with("ld.");
  const bool stores = origin.opcode.starts_with("st.");
  const std::span<const Slot> operands(instruction.operands);
  const auto read = operands.subspan(loads ? instruction.count : stores || origin.opcode == "bra" ? 0 : 1);
  if (std::ranges::any_of(read, [&](Slot slot) { return watch.awaited.contains(slot); })) {
    // A move only renames a register.
    if (origin.opcode.starts_with("mov.")) {
      watch.awaited.insert(operands[0]);
    } else {
      watch.wait();
    }
  }
  if (!loads && !stores) return;

  std::uint64_t address =
      registers[operands[loads ? instruction.count : 0]] + static_cast<std::uint64_t>(instruction.offset);
  const Space space = instruction.space == Space::generic ? space_of(address) : instruction.space;
  if (space != Space::global && space != Space::shared) return;
  if (space == Space::shared) address = static_cast<std::uint32_t>(address);
  Access& access = accesses_[{block, thread / limits::warp_size, position, watch.executions[position]++}];
  access.space = space;
  access.stores = stores;
  access.bytes = instruction.type.bytes() * instruction.count;
  access.addresses[thread % limits::warp_size] = address;
  if (loads && space == Space::global) {
    watch.awaited.insert(operands.begin(), operands.begin() + instruction.count);
    if (loaded_.emplace(block, address).second) watch.pending += access.bytes;
  }
}

std::size_t Profiler::bytes_in_flight() const {
  if (loaded_.empty()) return SIZE_MAX;
  double sum = 0;
  for (const auto& [thread, watch] : watches_) sum += watch.bytes == 0 ? 0 : watch.squares / watch.bytes;
  const unsigned resident =
      watched_.max_threads * watched_.least_blocks / launch_.threads() * launch_.threads();
  return static_cast<std::size_t>(sum / static_cast<double>(watches_.size()) * resident);
}

void Profiler::add_to(Profile& profile) const {
  profile.bytes_in_flight =
      std::min(bytes_in_flight(), profile.kernels++ == 0 ? SIZE_MAX : profile.bytes_in_flight);
  profile.instructions += instructions_;
  for (const auto& [key, access] : accesses_) {
    if (access.space == Space::shared) {
      ++profile.shared_accesses;
      profile.bank_conflicts += count_conflicts(access.addresses, access.bytes);
      continue;
    }
    const std::size_t bytes = count_blocks(access.addresses, access.bytes) * access.bytes;
    (access.stores ? profile.bytes_stored : profile.bytes_loaded) += bytes;
    (access.stores ? profile.peer_bytes_stored : profile.peer_bytes_loaded) +=
        count_peers(access.addresses, launch_.device) * access.bytes;
    if (access.bytes == 16) profile.vector_bytes += bytes;
    if (const std::size_t sectors = count_blocks(access.addresses, sector_bytes);
        sectors > 8 && 2 * bytes < sectors * sector_bytes)
      ++(access.stores ? profile.uncoalesced_stores : profile.uncoalesced_loads);
  }
}

}  // namespace shardwright::emulator
