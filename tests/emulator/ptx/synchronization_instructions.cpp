// SPDX-License-Identifier: MIT
#include "ptx/synchronization_instructions.hpp"

#include <algorithm>
#include <array>

#include "ptx/handler.hpp"
#include "ptx/statement.hpp"
#include "races/block_order.hpp"

namespace shardwright::emulator {
namespace {

// Each family is in the order in which its decoder lists the modifiers.
enum WarpOperation : std::uint8_t {
  shuffle_up,
  shuffle_down,
  shuffle_butterfly,
  shuffle_index,
  vote_all,
  vote_any,
  vote_uniform,
  vote_ballot,
  match_any,
  match_all,
  reduce_add,
  reduce_minimum,
  reduce_maximum,
  reduce_and,
  reduce_or,
  reduce_xor,
  warp_barrier,
};
enum BarrierOperation : std::uint8_t { count_true, all_true, any_true, plain };
enum BarrierOperand : std::uint8_t { barrier_result, barrier_number, barrier_predicate };

constexpr std::uint64_t undefined_value = 0x0101010101010101ULL * poison_byte;

/// What the lanes of a warp operation brought to it, read before any result overwrites it.
struct Contributions {
  std::array<std::uint64_t, limits::warp_size> values;
  std::uint32_t members;

  [[nodiscard]] std::uint32_t lanes_with(std::uint64_t value) const {
    std::uint32_t lanes = 0;
    for (const unsigned lane : lanes_of(members)) lanes |= std::uint32_t{values[lane] == value} << lane;
    return lanes;
  }
};

Operands operands_of(const Thread& thread) { return {*thread.resume, thread.registers}; }

void shuffle(const Operands& operands, int lane, const Contributions& warp) {
  const auto distance = static_cast<int>(operands.word(warp_lane) & 31);
  const auto segment_mask = static_cast<int>(operands.word(warp_segment) >> 8 & 31);
  const int bound =
      (lane & segment_mask) | (static_cast<int>(operands.word(warp_segment) & 31) & ~segment_mask);
  const std::array sources{lane - distance, lane + distance, lane ^ distance,
                           (lane & segment_mask) | (distance & ~segment_mask)};
  int source = sources[operands.instruction.variant];
  const bool in_range = operands.instruction.variant == shuffle_up ? source >= bound : source <= bound;
  if (!in_range) source = lane;
  operands[warp_result] = (warp.members >> source & 1) != 0 ? warp.values[source] : undefined_value;
  operands[warp_predicate] = in_range;
}

std::uint64_t vote(std::uint8_t operation, const Contributions& warp) {
  const std::uint32_t ballot = warp.lanes_with(1);
  switch (operation) {
    case vote_all: return ballot == warp.members;
    case vote_any: return ballot != 0;
    case vote_uniform: return ballot == 0 || ballot == warp.members;
    default: return ballot;
  }
}

std::int64_t reduce(std::uint8_t operation, const Contributions& warp) {
  // The values are 32 bits wide and extended, so a signed comparison suits the unsigned ones too.
  auto result = static_cast<std::int64_t>(warp.values[*lanes_of(warp.members)]);
  for (const unsigned lane : lanes_of(warp.members & (warp.members - 1))) {
    const auto value = static_cast<std::int64_t>(warp.values[lane]);
    const std::array results{result + value, std::min(result, value), std::max(result, value),
                             result & value, result | value,          result ^ value};
    result = results.at(operation - reduce_add);
  }
  return result;
}

const Instruction* wait_for_warp(const Instruction* self, Registers /*registers*/, Thread& thread) {
  return thread.pause(Thread::Status::at_warp_operation, self);
}

const Instruction* wait_for_block(const Instruction* self, Registers /*registers*/, Thread& thread) {
  return thread.pause(Thread::Status::at_barrier, self);
}

/// Moves the operands to the places that WarpOperand names.
Handler decode_warp_operation(Statement& statement, int operation, std::size_t source_count) {
  statement.require(statement.take("sync"));
  statement.instruction.variant = static_cast<std::uint8_t>(operation);
  statement.take_signature(statement.first_operand_size + source_count + 1);
  std::vector<Slot>& operands = statement.operands;
  if (statement.first_operand_size == 1) operands.insert(operands.begin() + warp_predicate, slots::sink);
  operands.insert(operands.end() - 1, 3 - source_count, slots::sink);
  return wait_for_warp;
}

Handler decode_shuffle(Statement& statement) {
  return decode_warp_operation(statement,
                               shuffle_up + statement.require_one_of({"up", "down", "bfly", "idx"}), 3);
}

Handler decode_vote(Statement& statement) {
  const Handler handler = decode_warp_operation(
      statement, vote_all + statement.require_one_of({"all", "any", "uni", "ballot"}), 1);
  statement.instruction.type = {.bits = 1};
  return handler;
}

Handler decode_match(Statement& statement) {
  return decode_warp_operation(statement, match_any + statement.require_one_of({"any", "all"}), 1);
}

Handler decode_warp_reduce(Statement& statement) {
  return decode_warp_operation(
      statement, reduce_add + statement.require_one_of({"add", "min", "max", "and", "or", "xor"}), 1);
}

/// Stores in `count` whether all threads must execute this very instruction.
Handler decode_barrier(Statement& statement) {
  Instruction& instruction = statement.instruction;
  std::vector<Slot>& operands = statement.operands;
  if (statement.take("warp")) {
    statement.require(statement.take("sync") && operands.size() == 1);
    instruction.variant = warp_barrier;
    instruction.ordering.only_orders = true;
    operands.insert(operands.begin(), warp_members, slots::sink);
    return wait_for_warp;
  }
  statement.ignore({"cta"});
  instruction.count = statement.take("aligned") || statement.opcode() == "bar" ? 1 : 0;
  if (statement.take("red")) {
    instruction.variant = statement.require_one_of({"popc", "and", "or"});
    statement.take_signature(3);
  } else {
    statement.require(statement.take("sync") && operands.size() == 1);
    instruction.variant = plain;
    instruction.ordering.only_orders = true;
    operands.insert(operands.begin(), slots::sink);
  }
  return wait_for_block;
}

/// Threads run one at a time, which is as diverged as a warp can be.
Handler decode_active_mask(Statement& statement) {
  statement.take_signature(1);
  return [](const Instruction* self, Registers registers, Thread& thread) {
    registers[self->operands[0]] = 1U << thread.index % limits::warp_size;
    return self + 1;
  };
}

/// The total order of `fence.sc` is not followed, so it counts as `fence.acq_rel`.
Handler decode_fence(Statement& statement) {
  Ordering& ordering = statement.instruction.ordering;
  statement.ignore({"sc", "acq_rel"});
  ordering.acquires = !statement.take("release");
  ordering.releases = !statement.take("acquire");
  ordering.only_orders = true;
  ordering.scope = std::array{Scope::cta, Scope::gpu, Scope::gpu, Scope::sys}.at(
      statement.require_one_of({"cta", "gl", "gpu", "sys"}));
  return [](const Instruction* self, Registers /*registers*/, Thread& thread) {
    if (thread.order != nullptr) thread.order->fence(thread.index, self->ordering);
    return self + 1;
  };
}

Handler decode_sleep(Statement& statement) {
  statement.take_signature(1);
  return [](const Instruction* self, Registers /*registers*/, Thread& thread) {
    *thread.global_polls += global_polls_per_turn;
    return thread.pause(Thread::Status::runnable, self + 1);
  };
}

}  // namespace

void complete_warp_operation(Thread* lanes, std::uint32_t members) {
  const std::uint8_t operation = lanes[*lanes_of(members)].resume->variant;
  if (operation == warp_barrier) {
    const Thread& first = lanes[*lanes_of(members)];
    if (first.order != nullptr) first.order->pass_warp_barrier(first.index - *lanes_of(members), members);
    return;
  }
  Contributions warp{{}, members};
  for (const unsigned lane : lanes_of(members))
    warp.values[lane] = operands_of(lanes[lane]).typed(warp_value);

  std::uint64_t common = 0;
  if (operation >= reduce_add) {
    common = static_cast<std::uint64_t>(reduce(operation, warp));
  } else if (operation >= vote_all && operation <= vote_ballot) {
    common = vote(operation, warp);
  }
  for (const unsigned lane : lanes_of(members)) {
    const Operands operands = operands_of(lanes[lane]);
    if (operation <= shuffle_index) {
      shuffle(operands, static_cast<int>(lane), warp);
    } else if (operation == match_any || operation == match_all) {
      const std::uint32_t equal = warp.lanes_with(warp.values[lane]);
      operands[warp_result] = operation == match_any || equal == members ? equal : 0;
      operands[warp_predicate] = equal == members;
    } else {
      operands[warp_result] = common;
    }
  }
}

bool same_barrier(const Thread& first, const Thread& second) {
  const bool aligned = first.resume->count != 0 || second.resume->count != 0;
  return (aligned ? first.resume == second.resume : first.resume->variant == second.resume->variant) &&
         operands_of(first).word(barrier_number) == operands_of(second).word(barrier_number);
}

void complete_block_barrier(std::span<Thread> threads) {
  std::uint64_t arrived = 0;
  std::uint64_t votes = 0;
  for (const Thread& thread : threads) {
    if (thread.status == Thread::Status::exited) continue;
    if (thread.resume->variant == plain) return;
    ++arrived;
    votes += operands_of(thread).predicate(barrier_predicate) ? 1 : 0;
  }
  const std::array<std::uint64_t, 3> results{votes, votes == arrived, votes != 0};
  for (const Thread& thread : threads) {
    if (thread.status != Thread::Status::exited)
      operands_of(thread)[barrier_result] = results.at(thread.resume->variant);
  }
}

DecoderTable synchronization_decoders() {
  return {{"shfl", decode_shuffle},           {"vote", decode_vote},    {"match", decode_match},
          {"redux", decode_warp_reduce},      {"bar", decode_barrier},  {"barrier", decode_barrier},
          {"activemask", decode_active_mask}, {"membar", decode_fence}, {"fence", decode_fence},
          {"nanosleep", decode_sleep}};
}

}  // namespace shardwright::emulator
