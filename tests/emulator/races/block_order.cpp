// SPDX-License-Identifier: MIT
#include "races/block_order.hpp"

#include <algorithm>

#include "ptx/launch.hpp"
#include "ptx/synchronization_instructions.hpp"

namespace shardwright::emulator {
namespace {

constexpr std::array scopes{Scope::cta, Scope::gpu, Scope::sys};

std::size_t index_of(Scope scope) { return static_cast<std::size_t>(scope); }

/// Either may be null.
std::shared_ptr<const Clock> joined(const std::shared_ptr<const Clock>& first,
                                    const std::shared_ptr<const Clock>& second) {
  if (!first || !second || first == second) return first ? first : second;
  auto both = std::make_shared<Clock>(*first);
  both->join(*second);
  return both;
}

/// Those of one device and scope become one, or a counter that n blocks add to would keep n of them.
void publish(Cell& cell, Release release) {
  const auto alike = std::ranges::find_if(cell.releases, [&](const Release& other) {
    return other.bytes == release.bytes && other.scope == release.scope &&
           other.agent.scope_with(release.agent) <= std::min(release.scope, Scope::gpu);
  });
  if (alike == cell.releases.end()) return cell.releases.push_back(std::move(release));
  release.clock = joined(alike->clock, release.clock);
  *alike = std::move(release);
}

}  // namespace

BlockOrder::BlockOrder(const Launch& launch, const Work& work, ClockPointer before, std::uint64_t block)
    : launch_(launch),
      epoch_{work, block},
      before_(std::move(before)),
      known_(before_),
      threads_(launch.threads()) {}

Epoch BlockOrder::epoch_of(unsigned thread) const {
  return {epoch_.work, epoch_.block, epoch_.barriers, thread, threads_[thread].releases};
}

const BlockOrder::ClockPointer& BlockOrder::known_to(unsigned thread) const {
  return threads_[thread].known ? threads_[thread].known : known_;
}

BlockOrder::ClockPointer BlockOrder::release(unsigned thread) {
  auto clock = std::make_shared<Clock>(*known_to(thread));
  clock->add({epoch_of(thread)});
  ++threads_[thread].releases;
  return clock;
}

void BlockOrder::access(unsigned thread, std::size_t position, Space space, std::uint64_t address,
                        unsigned size, bool writes) {
  const Ordering& ordering = launch_.kernel->code[position].ordering;
  if (space == Space::shared && address / cell_bytes >= shared_.size())
    shared_.resize(address / cell_bytes + 1);
  Cell& cell = space == Space::shared ? shared_[address / cell_bytes] : global_cell(address);
  const Access access{.agent = {epoch_of(thread), launch_.device},
                      .kernel = launch_.kernel,
                      .position = position,
                      .bytes = bytes_of_cell(address, size),
                      .writes = writes,
                      .scope = ordering.scope};
  if (ordering.returns_value) acquire_from(cell, access, ordering.acquires);
  // The read-only cache may hold a line from any time since the launch began.
  ordering.non_coherent ? cell.record(access, *before_, false) : cell.record(access, *known_to(thread));
  if (writes) release_to(cell, access, ordering);
}

void BlockOrder::acquire_from(const Cell& cell, const Access& read, bool at_once) {
  const unsigned thread = read.agent.epoch.thread;
  ThreadOrder& own = threads_[thread];
  for (const Release& release : cell.releases) {
    const Scope needed = release.agent.scope_with(read.agent);
    if ((release.bytes & read.bytes) == 0 || std::min(release.scope, read.scope) < needed) continue;
    if (!at_once) {
      own.seen[index_of(needed)] = joined(own.seen[index_of(needed)], release.clock);
    } else if (std::exchange(own.last_acquired, release.clock) != release.clock) {
      own.known = joined(known_to(thread), release.clock);
    }
  }
}

void BlockOrder::release_to(Cell& cell, const Access& write, const Ordering& ordering) {
  const unsigned thread = write.agent.epoch.thread;
  // A read-modify-write passes on what was released, and so does a strong write by the same thread.
  std::erase_if(cell.releases, [&](const Release& old) {
    const bool is_own = old.agent.epoch.shares_block(epoch_) && old.agent.epoch.thread == thread;
    return (old.bytes & write.bytes) != 0 && !ordering.modifies && !(is_own && write.scope != Scope::none);
  });
  if (write.scope == Scope::none) return;
  if (ordering.releases) return publish(cell, {write.agent, write.bytes, write.scope, release(thread)});
  for (const Scope scope : scopes) {
    if (const ClockPointer& fenced = threads_[thread].fenced[index_of(scope)])
      publish(cell, {write.agent, write.bytes, std::min(scope, write.scope), fenced});
  }
}

void BlockOrder::fence(unsigned thread, const Ordering& ordering) {
  ThreadOrder& own = threads_[thread];
  for (const Scope scope : scopes) {
    if (ordering.acquires && scope <= ordering.scope)
      own.known = joined(known_to(thread), std::exchange(own.seen[index_of(scope)], nullptr));
  }
  if (ordering.releases) own.fenced[index_of(ordering.scope)] = release(thread);
}

void BlockOrder::pass_warp_barrier(unsigned first_thread, std::uint32_t lanes) {
  const ClockPointer* previous = &known_to(first_thread + *lanes_of(lanes));
  auto clock = std::make_shared<Clock>(**previous);
  std::vector<Epoch> ended;
  for (const unsigned lane : lanes_of(lanes)) {
    const ClockPointer& known = known_to(first_thread + lane);
    if (*std::exchange(previous, &known) != known) clock->join(*known);
    ended.push_back(epoch_of(first_thread + lane));
    ++threads_[first_thread + lane].releases;
  }
  clock->add(std::move(ended));
  for (const unsigned lane : lanes_of(lanes)) threads_[first_thread + lane].known = clock;
}

void BlockOrder::pass_barrier() {
  ClockPointer previous;
  for (ThreadOrder& thread : threads_) {
    if (thread.known && thread.known != previous) known_ = joined(known_, previous = thread.known);
    thread.known = nullptr;
  }
  ++epoch_.barriers;
}

Clock BlockOrder::end() {
  pass_barrier();
  Clock known = *known_;
  known.add(epoch_.work);
  return known;
}

}  // namespace shardwright::emulator
