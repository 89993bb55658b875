// SPDX-License-Identifier: MIT
#include "ptx/control_instructions.hpp"

#include <cstring>

#include "core/failure.hpp"
#include "core/state.hpp"
#include "ptx/thread.hpp"

namespace shardwright::emulator {
namespace {

template <class T>
T read_local(const Thread& thread, std::uint64_t offset) {
  T value;
  std::memcpy(&value, thread.local + offset, sizeof value);
  return value;
}

std::string read_string(std::uint64_t address) {
  const Allocation* allocation = find_allocation(address);
  if (allocation == nullptr) return "?";
  const std::size_t offset = address - allocation->address;
  const auto* characters = reinterpret_cast<const char*>(allocation->bytes + offset);
  return {characters, strnlen(characters, allocation->size - offset)};
}

}  // namespace

const Instruction* branch(const Instruction* self, Registers /*registers*/, Thread& thread) {
  if (self->offset <= 0) thread.grid->count_branch();
  return self + self->offset;
}

const Instruction* branch_if(const Instruction* self, Registers registers, Thread& thread) {
  return (registers[self->operands[0]] & 1) != 0 ? branch(self, registers, thread)
                                                 : proceed(self + 1, registers, thread);
}

const Instruction* branch_unless(const Instruction* self, Registers registers, Thread& thread) {
  return (registers[self->operands[0]] & 1) == 0 ? branch(self, registers, thread)
                                                 : proceed(self + 1, registers, thread);
}

const Instruction* branch_indexed(const Instruction* self, Registers registers, Thread& /*thread*/) {
  const auto index = static_cast<std::uint32_t>(registers[self->operands[0]]);
  if (index >= self->offset) throw Failure(text("branch index ", index, " is past the end of its table"));
  return self + 1 + index;
}

const Instruction* exit_thread(const Instruction* self, Registers /*registers*/, Thread& thread) {
  return thread.pause(Thread::Status::exited, self);
}

const Instruction* read_global_timer(const Instruction* self, Registers registers, Thread& thread) {
  registers[self->operands[0]] = static_cast<std::uint64_t>(state().device_time.count());
  return continue_after_poll(self, thread, true);
}

const Instruction* trap(const Instruction* /*self*/, Registers /*registers*/, Thread& /*thread*/) {
  throw Failure("the kernel trapped");
}

const Instruction* fail_assertion(const Instruction* self, Registers registers, Thread& thread) {
  const auto condition = read_local<std::uint64_t>(thread, registers[self->operands[0]]);
  const auto file = read_local<std::uint64_t>(thread, registers[self->operands[1]]);
  const auto line = read_local<std::uint32_t>(thread, registers[self->operands[2]]);
  throw Failure(
      text("device assertion failed: ", read_string(condition), " (", read_string(file), ":", line, ")"),
      cudaErrorAssert);
}

}  // namespace shardwright::emulator
