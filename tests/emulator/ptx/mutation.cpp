// SPDX-License-Identifier: MIT
#include "ptx/mutation.hpp"

#include <deque>
#include <map>
#include <vector>

#include "core/failure.hpp"
#include "core/state.hpp"
#include "ptx/module.hpp"
#include "ptx/thread.hpp"

namespace shardwright::emulator {
namespace {

struct Mutation {
  std::size_t position;
  Instruction replacement;
  const char* change;
};

struct Mutants {
  std::string kernel_name;
  int number = -1;  ///< among the changes of the kernels that have yet to be launched
  Mutant report;
  std::map<const Kernel*, const Kernel*> by_original;
  std::deque<Kernel> kernels;
  Handler handler = nullptr;  ///< of the changed instruction
};

const Instruction* skip(const Instruction* self, Registers /*registers*/, Thread& /*thread*/) {
  return self + 1;
}

const Instruction* report_and_execute(const Instruction* self, Registers registers, Thread& thread) {
  auto& mutants = immortal<Mutants>();
  mutants.report.was_executed = true;
  return mutants.handler(self, registers, thread);
}

std::vector<Mutation> mutations_of(const Kernel& kernel) {
  std::vector<Mutation> all;
  for (std::size_t position = 0; position < kernel.code.size(); ++position) {
    const Ordering& ordering = kernel.code[position].ordering;
    const auto add = [&](const char* change) -> Instruction& {
      return all.emplace_back(Mutation{position, kernel.code[position], change}).replacement;
    };
    if (ordering.only_orders) {
      add("removed").execute = skip;
    } else {
      if (ordering.acquires) add("without its acquire").ordering.acquires = false;
      if (ordering.releases) add("without its release").ordering.releases = false;
    }
    const bool is_global_atomic = ordering.modifies && kernel.code[position].space != Space::shared;
    if (ordering.scope > Scope::cta && (ordering.acquires || ordering.releases || is_global_atomic))
      add("with a narrower scope").ordering.scope = ordering.scope == Scope::sys ? Scope::gpu : Scope::cta;
  }
  return all;
}

}  // namespace

const Kernel* kernel_to_launch(const Kernel& kernel) {
  auto& mutants = immortal<Mutants>();
  if (mutants.kernel_name.empty() || kernel.name.find(mutants.kernel_name) == std::string::npos)
    return &kernel;
  const auto [entry, is_new] = mutants.by_original.try_emplace(&kernel, &kernel);
  if (!is_new || mutants.number < 0) return entry->second;
  const std::vector<Mutation> all = mutations_of(kernel);
  const auto number = static_cast<std::size_t>(mutants.number);
  mutants.number -= static_cast<int>(all.size());
  if (number >= all.size()) return &kernel;

  const auto& [position, replacement, change] = all[number];
  Kernel& mutant = mutants.kernels.emplace_back(kernel);
  mutant.code[position] = replacement;
  mutants.handler = std::exchange(mutant.code[position].execute, report_and_execute);
  const Origin& origin = kernel.origins[position];
  mutants.report.change = text(origin.opcode, " ", change, " ", kernel.module->locate(origin));
  return entry->second = &mutant;
}

void set_mutant(const std::string& kernel_name, int number) {
  const std::lock_guard lock(state().mutex);
  auto& mutants = immortal<Mutants>();
  mutants.kernel_name = kernel_name;
  mutants.number = number;
  mutants.report = {};
  mutants.by_original.clear();
}

Mutant mutant() {
  const std::lock_guard lock(state().mutex);
  return immortal<Mutants>().report;
}

}  // namespace shardwright::emulator
