// SPDX-License-Identifier: MIT
#include "ptx/symbols.hpp"

#include <algorithm>
#include <array>

#include "ptx/module.hpp"

namespace shardwright::emulator {
namespace {

// In the order of their slots.
constexpr std::array<std::string_view, slots::first_free> special_registers{
    "%tid.x",       "%tid.y",
    "%tid.z",       "%ntid.x",
    "%ntid.y",      "%ntid.z",
    "%ctaid.x",     "%ctaid.y",
    "%ctaid.z",     "%nctaid.x",
    "%nctaid.y",    "%nctaid.z",
    "%laneid",      "%warpid",
    "%lanemask_eq", "%lanemask_lt",
    "%lanemask_le", "%lanemask_gt",
    "%lanemask_ge", "%dynamic_smem_size",
    "%globaltimer", "_"};

constexpr std::uint32_t dynamic_shared_alignment = 1024;

}  // namespace

Binding Symbols::place(const Declaration& declaration, Space space) {
  Layout& layout = space == Space::shared  ? kernel_.shared
                   : space == Space::local ? kernel_.local
                                           : kernel_.parameters;
  const std::uint32_t offset = layout.add(declaration.size, declaration.alignment);
  return {constant(offset), space, {offset, declaration.size}};
}

Binding Symbols::declare_variable(const Declaration& declaration, Space space) {
  // A function's shared variable is one variable, however many times the function is expanded.
  const bool placed = space == Space::shared && imported_.contains(declaration.name);
  const Binding binding = placed ? imported_[declaration.name] : place(declaration, space);
  if (space == Space::shared) imported_[declaration.name] = binding;
  bind(declaration.name, binding);
  return binding;
}

Binding Symbols::resolve(std::string_view name) {
  const std::string_view prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto found = scope->names.find(name); found != scope->names.end()) return found->second;
    if (const auto range = scope->ranges.find(prefix);
        range != scope->ranges.end() && prefix != name &&
        Lexer(name.substr(prefix.size())).number() < range->second) {
      return scope->names[name] = {fresh_slot()};
    }
    if (scope->function) break;
  }
  if (const std::optional<Slot> slot = special_register(name)) return {*slot};
  if (const auto found = imported_.find(name); found != imported_.end()) return found->second;
  return imported_[name] = import_from_module(name);
}

std::optional<Slot> Symbols::special_register(std::string_view name) {
  if (name == "WARP_SZ") return constant(limits::warp_size);
  const auto slot = static_cast<Slot>(std::ranges::find(special_registers, name) - special_registers.begin());
  if (slot == special_registers.size()) return std::nullopt;
  if (slot >= slots::lane && slot < slots::dynamic_shared_bytes) kernel_.reads_lane_registers = true;
  return slot;
}

Binding Symbols::import_from_module(std::string_view name) {
  const Module::Symbol* symbol = kernel_.module->find(name);
  if (symbol != nullptr && symbol->kind == Module::Kind::global_variable) {
    return {kernel_.variables.emplace_back(fresh_slot(), name).first, Space::global};
  }
  if (symbol != nullptr && symbol->kind == Module::Kind::shared_variable) {
    Lexer lexer(symbol->source);
    const Declaration declaration = parse_declaration(lexer);
    return declaration.size == 0 ? Binding{dynamic_shared_slot_, Space::shared}
                                 : place(declaration, Space::shared);
  }
  throw Failure(text("unknown operand ", name), cudaErrorInvalidPtx);
}

Slot Symbols::constant(std::uint64_t value) {
  const auto [entry, is_new] = constants_.try_emplace(value);
  if (is_new) entry->second = kernel_.constants.emplace_back(fresh_slot(), value).first;
  return entry->second;
}

void Symbols::finish() {
  kernel_.dynamic_shared_offset = kernel_.shared.next_offset(dynamic_shared_alignment);
  kernel_.constants.emplace_back(dynamic_shared_slot_, kernel_.dynamic_shared_offset);
}

}  // namespace shardwright::emulator
