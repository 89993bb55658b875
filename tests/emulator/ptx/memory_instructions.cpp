// SPDX-License-Identifier: MIT
// Loads, stores, atomics and address conversions. One thread runs at a time, so memory is sequentially
// consistent; it is the race detector that holds a program to its orders and scopes.
#include <algorithm>
#include <cstring>

#include "core/state.hpp"
#include "ptx/addressing.hpp"
#include "ptx/handler.hpp"
#include "ptx/statement.hpp"

namespace shardwright::emulator {
namespace {

/// Module constants are kept in global memory, and the parameters of device functions in local memory.
Space take_space(Statement& statement) {
  constexpr std::array spaces{Space::global, Space::global, Space::shared,
                              Space::shared, Space::local,  Space::parameter};
  const auto choice = statement.take_one_of({"global", "const", "shared", "shared::cta", "local", "param"});
  const Space space = choice ? spaces.at(*choice) : Space::generic;
  const bool variable_decides = space == Space::generic || space == Space::parameter;
  return statement.instruction.space = variable_decides ? statement.variable_space.value_or(space) : space;
}

/// An atomic is relaxed and of the scope `gpu` unless it says otherwise. `volatile` means `relaxed.sys`.
void take_ordering(Statement& statement, bool atomic) {
  Ordering& ordering = statement.instruction.ordering;
  const bool both = statement.take("acq_rel");
  ordering.acquires = both || statement.take("acquire");
  ordering.releases = both || statement.take("release");
  ordering.modifies = atomic;
  ordering.returns_value = statement.opcode() != "st" && statement.opcode() != "red";
  const bool strong = statement.take("relaxed") || ordering.acquires || ordering.releases || atomic;
  if (const auto scope = statement.take_one_of({"cta", "gpu", "sys"})) {
    statement.require(strong);
    ordering.scope = static_cast<Scope>(*scope + 1);
  } else {
    statement.require(!strong || atomic);
    ordering.scope = atomic ? Scope::gpu : statement.take("volatile") ? Scope::sys : Scope::none;
  }
  statement.ignore({"weak"});
}

/// Goes on after a strong write has changed global memory, which may be what another thread waits for.
const Instruction* continue_after_signal(const Instruction* self, Thread& thread) {
  ++state().activity;
  if (draw(2) == 0) return self + 1;
  *thread.global_polls += global_polls_per_turn;
  return thread.pause(Thread::Status::runnable, self + 1);
}

void take_access_shape(Statement& statement) {
  Instruction& instruction = statement.instruction;
  const auto vector = statement.take_one_of({"v2", "v4"});
  instruction.count = vector ? 2 << *vector : 1;
  take_ordering(statement, false);
  instruction.ordering.non_coherent = statement.take("nc");
  instruction.polls = statement.take_one_of({"cv", "cg"}) || instruction.ordering.scope != Scope::none;
  statement.ignore({"ca", "cs", "lu", "wb", "wt", "L1::evict_normal", "L1::evict_unchanged",
                    "L1::evict_first", "L1::evict_last", "L1::no_allocate", "L2::64B", "L2::128B",
                    "L2::256B"});
  statement.require(statement.take_signature(1U + instruction.count).bytes() * instruction.count <= 16);
  take_space(statement);
}

/// Calls `select` with a value of the unsigned type as wide as `type`.
template <class Select>
Handler for_width(Type type, Select select) {
  switch (type.bits) {
    case 8: return select(std::uint8_t{});
    case 16: return select(std::uint16_t{});
    case 32: return select(std::uint32_t{});
    case 64: return select(std::uint64_t{});
    default: return nullptr;
  }
}

/// Calls `select` with the instruction's space as a constant, and a value of its width.
template <class Select>
Handler for_access(const Instruction& instruction, Select select) {
  const auto in = [&]<Space space>() {
    return for_width(instruction.type,
                     [&](auto element) { return select(std::integral_constant<Space, space>{}, element); });
  };
  switch (instruction.space) {
    case Space::global: return in.template operator()<Space::global>();
    case Space::shared: return in.template operator()<Space::shared>();
    case Space::local: return in.template operator()<Space::local>();
    case Space::parameter: return in.template operator()<Space::parameter>();
    default: return in.template operator()<Space::generic>();
  }
}

bool reaches_global(const Instruction& instruction, std::uint64_t address) {
  return (instruction.space == Space::generic ? space_of(address) : instruction.space) == Space::global;
}

template <class T>
std::uint64_t read_element(const Instruction& instruction, const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return instruction.type.is_signed
             ? static_cast<std::uint64_t>(std::int64_t{static_cast<std::make_signed_t<T>>(value)})
             : value;
}

template <Space space, class T>
const Instruction* load(const Instruction* self, Registers registers, Thread& thread) {
  const Operands operands{*self, registers};
  const std::uint64_t address = operands[self->count] + static_cast<std::uint64_t>(self->offset);
  const std::byte* bytes = locate<space>(self, thread, address, sizeof(T) * self->count, false);
  for (unsigned index = 0; index < self->count; ++index)
    operands[index] = read_element<T>(*self, bytes + index * sizeof(T));
  return self->polls ? continue_after_poll(self, thread, reaches_global(*self, address))
                     : proceed(self + 1, registers, thread);
}

/// Most threads of a small kernel do little but this, so its bounds are checked once, when it is decoded.
template <class T>
const Instruction* load_fixed_parameter(const Instruction* self, Registers registers, Thread& thread) {
  registers[self->operands[0]] = read_element<T>(*self, thread.grid->launch.parameters.data() + self->offset);
  return proceed(self + 1, registers, thread);
}

template <Space space, class T>
const Instruction* store(const Instruction* self, Registers registers, Thread& thread) {
  const Operands operands{*self, registers};
  const std::uint64_t address = operands[0] + static_cast<std::uint64_t>(self->offset);
  std::byte* bytes = locate<space>(self, thread, address, sizeof(T) * self->count, true);
  bool signals = false;
  for (unsigned index = 0; index < self->count; ++index) {
    const T value = operands.as<T>(1 + index);
    if (self->polls && std::memcmp(bytes + index * sizeof(T), &value, sizeof value) != 0) signals = true;
    std::memcpy(bytes + index * sizeof(T), &value, sizeof value);
  }
  if (signals && reaches_global(*self, address)) return continue_after_signal(self, thread);
  return proceed(self + 1, registers, thread);
}

Handler decode_load(Statement& statement) {
  take_access_shape(statement);
  Instruction& instruction = statement.instruction;
  if (statement.variable_space == Space::parameter && instruction.count == 1 && instruction.offset >= 0 &&
      instruction.offset + instruction.type.bytes() <= statement.variable.size) {
    instruction.offset += statement.variable.offset;
    return for_width(instruction.type, []<class T>(T) -> Handler { return load_fixed_parameter<T>; });
  }
  return for_access(instruction,
                    []<Space space, class T>(std::integral_constant<Space, space>, T) -> Handler {
                      return load<space, T>;
                    });
}

Handler decode_store(Statement& statement) {
  take_access_shape(statement);
  return for_access(statement.instruction,
                    []<Space space, class T>(std::integral_constant<Space, space>, T) -> Handler {
                      return store<space, T>;
                    });
}

enum Atomic : std::uint8_t {
  add,
  minimum,
  maximum,
  bit_and,
  bit_or,
  bit_xor,
  increment,
  decrement,
  exchange,
  compare_exchange
};

std::uint64_t add_floats(Type type, std::uint64_t first, std::uint64_t second, bool global) {
  const FloatFormat format = type.format;
  // The device flushes subnormals in f32 atomics on global memory, and nowhere else.
  const auto flushed = [&](std::uint64_t bits) {
    return global && format == float32 ? flush_subnormal(format, bits) : bits;
  };
  std::uint64_t result = 0;
  for (int shift = 0; shift < type.bits; shift += format.bits()) {
    const double sum = decode(format, flushed(first >> shift)) + decode(format, flushed(second >> shift));
    result |= flushed(encode(format, sum)) << shift;
  }
  return result;
}

std::uint64_t updated_value(const Operands& operands, std::uint64_t old, bool global) {
  const Type type = operands.instruction.type;
  const std::uint64_t value = operands.typed(2);
  const bool lower =
      type.is_signed ? static_cast<std::int64_t>(value) < static_cast<std::int64_t>(old) : value < old;
  switch (operands.instruction.variant) {
    case add: return type.is_float() ? add_floats(type, old, value, global) : old + value;
    case minimum: return lower ? value : old;
    case maximum: return lower ? old : value;
    case bit_and: return old & value;
    case bit_or: return old | value;
    case bit_xor: return old ^ value;
    case increment: return old >= value ? 0 : old + 1;
    case decrement: return old == 0 || old > value ? value : old - 1;
    case exchange: return value;
    default: return old == value ? operands.typed(3) : old;
  }
}

const Instruction* update_atomically(const Instruction* self, Registers registers, Thread& thread) {
  const Operands operands{*self, registers};
  std::uint64_t address = operands[1] + static_cast<std::uint64_t>(self->offset);
  const bool global = reaches_global(*self, address);
  if (self->space == Space::shared) address = window_of(Space::shared) + static_cast<std::uint32_t>(address);
  if (space_of(address) == Space::local)
    fail_access("an atomic on local memory", address, self->type.bytes());
  std::byte* bytes = locate<Space::generic>(self, thread, address, self->type.bytes(), true);
  std::uint64_t old = 0;
  std::memcpy(&old, bytes, self->type.bytes());
  old = self->type.extend(old);
  const std::uint64_t updated = updated_value(operands, old, global);
  std::memcpy(bytes, &updated, self->type.bytes());
  operands[0] = old;
  // Blocks that draw tickets would otherwise run in the order of their tickets, and never have to wait.
  if (global && thread.grid->descending) *thread.global_polls += global_polls_per_turn;
  // An atomic that changes nothing is how a thread waits for a lock or a flag.
  if (updated == old) return continue_after_poll(self, thread, global);
  return global ? continue_after_signal(self, thread) : self + 1;
}

Handler decode_atomic(Statement& statement) {
  Instruction& instruction = statement.instruction;
  if (statement.opcode() == "red") statement.operands.insert(statement.operands.begin(), slots::sink);
  instruction.variant =
      statement.require_one_of({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"});
  const Type type = statement.take_signature(instruction.variant == compare_exchange ? 4 : 3);
  statement.require(!type.is_float() || instruction.variant == add);
  statement.ignore({"noftz"});
  take_ordering(statement, true);
  statement.require(take_space(statement) <= Space::shared);
  return update_atomically;
}

Handler decode_convert_address(Statement& statement) {
  statement.require(statement.take_signature(2).bits == 64);
  take_space(statement);
  if (statement.take("to"))
    return computes([](Operands in) { return in[1] - window_of(in.instruction.space); });
  return computes([](Operands in) { return in[1] + window_of(in.instruction.space); });
}

Handler decode_is_in_space(Statement& statement) {
  statement.require_operands(2);
  statement.require(!statement.take("const"));
  take_space(statement);
  return computes([](Operands in) { return space_of(in[1]) == in.instruction.space; });
}

}  // namespace

DecoderTable memory_decoders() {
  return {{"ld", decode_load},
          {"ldu", decode_load},
          {"st", decode_store},
          {"atom", decode_atomic},
          {"red", decode_atomic},
          {"cvta", decode_convert_address},
          {"isspacep", decode_is_in_space}};
}

}  // namespace shardwright::emulator
