// SPDX-License-Identifier: MIT
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "core/memory.hpp"
#include "ptx/kernel.hpp"
#include "ptx/lexer.hpp"

namespace shardwright::emulator {

/// The device code of one translation unit. Nothing is read until a kernel or a variable is asked for.
class Module {
 public:
  enum class Kind { entry, function, global_variable, shared_variable };
  struct Symbol {
    Kind kind;
    /// The PTX from just after the directive that names the kind.
    std::string_view source;
  };

  /// `fat_binary` is what nvcc hands to __cudaRegisterFatBinary.
  explicit Module(const void* fat_binary) : fat_binary_(fat_binary) {}

  /// Parses the kernel on first use. @throws Failure if it holds anything that the interpreter does not know.
  const Kernel& kernel(std::string_view name);
  const Symbol* find(std::string_view name);
  /// The copy of a `.global` or `.const` variable on `device`, made and initialised on first use.
  const Allocation& variable(std::string_view name, int device);
  /// The PTX's target, such as 80.
  int architecture();
  /// "file:line", or nothing if the module was built without -lineinfo.
  [[nodiscard]] std::string locate(const Origin& origin) const;

 private:
  void index();
  void index_line(std::string_view source);
  std::uint64_t initial_value(Lexer& lexer, int device);

  const void* fat_binary_;
  int architecture_ = 0;
  std::unordered_map<std::string_view, Symbol> symbols_;
  std::unordered_map<std::uint64_t, std::string_view> files_;
  std::unordered_map<std::string_view, Kernel> kernels_;
  std::map<std::pair<std::string_view, int>, const Allocation*> variables_;
};

}  // namespace shardwright::emulator
