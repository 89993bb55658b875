// SPDX-License-Identifier: MIT
#include "races/shadow.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "core/failure.hpp"
#include "core/memory.hpp"
#include "core/operation.hpp"
#include "core/state.hpp"
#include "ptx/module.hpp"

namespace shardwright::emulator {
namespace {

/// No two allocations share a page.
constexpr std::uint64_t page_bytes = 256;
using Pages = std::map<std::uint64_t, std::array<Cell, page_bytes / cell_bytes>>;

/// Of the same bytes. Keeping them all would make a table that every thread reads cost their square.
constexpr std::ptrdiff_t most_reads = 4;

std::string describe(const Access& access) {
  const char* deed = access.writes ? "a write by " : "a read by ";
  if (access.kernel == nullptr) return text(deed, access.call);
  const Origin& origin = access.kernel->origins[access.position];
  return text(deed, origin.opcode, " ", access.kernel->module->locate(origin), " (instruction ",
              access.position, " of ", access.kernel->name, ", on device ", access.agent.device, ", block ",
              access.agent.epoch.block, ", thread ", access.agent.epoch.thread, ")");
}

/// PTX's term for two accesses that need no order between them.
bool are_morally_strong(const Access& first, const Access& second) {
  return first.bytes == second.bytes &&
         std::min(first.scope, second.scope) >= first.agent.scope_with(second.agent);
}

/// Makes room for `read` in place of the most similar one, so that other blocks and devices stay on record.
void limit_reads(std::vector<Access>& accesses, const Access& read) {
  const auto is_alike = [&](const Access& other) { return !other.writes && other.bytes == read.bytes; };
  if (std::ranges::count_if(accesses, is_alike) < most_reads) return;
  accesses.erase(std::ranges::min_element(accesses, {}, [&](const Access& other) {
    const Epoch& own = read.agent.epoch;
    return std::tuple(!is_alike(other), other.agent.scope_with(read.agent),
                      other.agent.epoch.work != own.work, other.agent.epoch.thread ^ own.thread);
  }));
}

}  // namespace

void Cell::record(const Access& access, const Clock& known, bool in_program_order) {
  for (Access& earlier : accesses) {
    if ((earlier.bytes & access.bytes) == 0) continue;
    const Epoch& epoch = earlier.agent.epoch;
    const bool ordered = (in_program_order && epoch.leads_to(access.agent.epoch)) || known.covers(epoch);
    const bool strong = are_morally_strong(earlier, access);
    if (!ordered && !strong && (earlier.writes || access.writes))
      throw Failure(text("data race between\n  ", describe(earlier), " and\n  ", describe(access)));
    // Whatever would race with the earlier one now races with this. And a write that a morally strong access
    // has seen precedes all that follows that access.
    if ((ordered && access.writes >= earlier.writes && access.scope <= earlier.scope) ||
        (strong && earlier.writes))
      earlier.bytes &= static_cast<std::uint16_t>(~access.bytes);
  }
  std::erase_if(accesses, [](const Access& earlier) { return earlier.bytes == 0; });
  if (!access.writes) limit_reads(accesses, access);
  accesses.push_back(access);
}

Cell& global_cell(std::uint64_t address) {
  return immortal<Pages>()[address / page_bytes][address % page_bytes / cell_bytes];
}

void forget_accesses(std::uint64_t address, std::size_t size) {
  auto& pages = immortal<Pages>();
  pages.erase(pages.lower_bound(address / page_bytes), pages.upper_bound((address + size - 1) / page_bytes));
}

void record_access(const char* call, const void* pointer, std::size_t size, bool writes) {
  const Operation& operation = running_operation();
  if (!operation.work().chain) return;
  const Allocation* allocation = find_allocation(address_of(pointer));
  if (allocation == nullptr) return;
  Access access{.agent = {{operation.work()}}, .call = call, .writes = writes};
  for (std::uint64_t address = allocation->original + (address_of(pointer) - allocation->address),
                     end = address + size;
       address < end;) {
    const std::uint64_t count = std::min(end - address, cell_bytes - address % cell_bytes);
    access.bytes = bytes_of_cell(address, count);
    Cell& cell = global_cell(address);
    cell.record(access, operation.clock());
    if (writes)
      std::erase_if(cell.releases, [&](const Release& old) { return (old.bytes & access.bytes) != 0; });
    address += count;
  }
}

}  // namespace shardwright::emulator
