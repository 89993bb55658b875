// SPDX-License-Identifier: MIT
#pragma once

#include "ptx/kernel.hpp"

/// The handlers that the parser emits itself, since they deal in labels and calls.
namespace shardwright::emulator {

const Instruction* branch(const Instruction* self, Registers registers, Thread& thread);
const Instruction* branch_if(const Instruction* self, Registers registers, Thread& thread);
const Instruction* branch_unless(const Instruction* self, Registers registers, Thread& thread);

/// Goes to one of the `offset` branches that follow it.
const Instruction* branch_indexed(const Instruction* self, Registers registers, Thread& thread);

const Instruction* exit_thread(const Instruction* self, Registers registers, Thread& thread);
const Instruction* read_global_timer(const Instruction* self, Registers registers, Thread& thread);
const Instruction* trap(const Instruction* self, Registers registers, Thread& thread);

/// The operands are the local addresses of the condition, the file and the line that `assert` passes.
const Instruction* fail_assertion(const Instruction* self, Registers registers, Thread& thread);

}  // namespace shardwright::emulator
