// SPDX-License-Identifier: MIT
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ptx/declaration.hpp"
#include "ptx/kernel.hpp"

namespace shardwright::emulator {

/// What a name stands for: a register, or a variable whose address is in `slot`.
struct Binding {
  Slot slot = 0;
  std::optional<Space> space{};
  Region region{};
};

/// Resolves the names of one kernel, and gives out its slots and its memory as they are first used.
class Symbols {
 public:
  explicit Symbols(Kernel& kernel) : kernel_(kernel) {}

  /// Names outside a function's scope are hidden from inside it.
  void open_scope(bool function) { scopes_.emplace_back().function = function; }
  void close_scope() { scopes_.pop_back(); }

  void declare_register(std::string_view name) { bind(name, {fresh_slot()}); }
  /// Declares `prefix<count>`.
  void declare_registers(std::string_view prefix, std::uint64_t count) {
    scopes_.back().ranges[prefix] = count;
  }
  Binding declare_variable(const Declaration& declaration, Space space);
  void bind(std::string_view name, const Binding& binding) { scopes_.back().names[name] = binding; }

  /// @throws Failure for an unknown name.
  Binding resolve(std::string_view name);
  Slot constant(std::uint64_t value);
  Slot fresh_slot() { return kernel_.slot_count++; }

  /// Places dynamic shared memory, which follows all static shared variables.
  void finish();

 private:
  struct Scope {
    std::unordered_map<std::string_view, Binding> names;
    std::unordered_map<std::string_view, std::uint64_t> ranges;
    bool function = false;
  };

  Binding place(const Declaration& declaration, Space space);
  std::optional<Slot> special_register(std::string_view name);
  Binding import_from_module(std::string_view name);

  Kernel& kernel_;
  std::vector<Scope> scopes_;
  std::unordered_map<std::string_view, Binding> imported_;
  std::unordered_map<std::uint64_t, Slot> constants_;
  Slot dynamic_shared_slot_ = fresh_slot();
};

}  // namespace shardwright::emulator
