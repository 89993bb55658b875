// SPDX-License-Identifier: MIT
#include "ptx/module.hpp"

#include <algorithm>
#include <cstring>

#include "core/failure.hpp"
#include "ptx/declaration.hpp"
#include "ptx/fat_binary.hpp"
#include "ptx/parser.hpp"

namespace shardwright::emulator {

void Module::index() {
  if (architecture_ != 0) return;
  const EmbeddedPtx ptx = extract_ptx(fat_binary_);
  // nvcc starts each declaration of the module on a line of its own, so the bodies need not be tokenised.
  for (std::string_view rest = ptx.source; !rest.empty();) {
    const std::string_view line = rest.substr(rest.starts_with("\t.file") ? 1 : 0);
    if (line.starts_with('.')) index_line(line);
    rest.remove_prefix(std::min(rest.find('\n'), rest.size() - 1) + 1);
  }
  architecture_ = ptx.architecture;
}

void Module::index_line(std::string_view source) {
  Lexer lexer(source);
  std::string_view directive = lexer.next();
  const bool external = directive == ".extern";
  if (external || directive == ".visible" || directive == ".weak") directive = lexer.next();
  source.remove_prefix(static_cast<std::size_t>(directive.end() - source.begin()));

  if (directive == ".file") {
    const std::uint64_t number = lexer.number();
    lexer.skip_past('"');
    files_[number] = lexer.skip_past('"');
  } else if (directive == ".target") {
    if (lexer.skip_past('\n').find("debug") != std::string_view::npos) {
      throw Failure("the device code was built with -G, which Meson adds at optimisation level 0",
                    cudaErrorInvalidPtx);
    }
  } else if (directive == ".entry") {
    symbols_[lexer.next()] = {Kind::entry, source};
  } else if (directive == ".func" && !external) {
    if (lexer.accept("(")) lexer.skip_past(')');
    // A definition follows its prototype, and so replaces it.
    symbols_[lexer.next()] = {Kind::function, source};
  } else if (directive == ".shared") {
    symbols_[parse_declaration(lexer).name] = {Kind::shared_variable, source};
  } else if ((directive == ".global" || directive == ".const") && !external) {
    symbols_[parse_declaration(lexer).name] = {Kind::global_variable, source};
  }
}

const Module::Symbol* Module::find(std::string_view name) {
  index();
  const auto found = symbols_.find(name);
  return found == symbols_.end() ? nullptr : &found->second;
}

int Module::architecture() {
  index();
  return architecture_;
}

const Kernel& Module::kernel(std::string_view name) {
  if (const auto found = kernels_.find(name); found != kernels_.end()) return found->second;
  const Symbol* symbol = find(name);
  if (symbol == nullptr || symbol->kind != Kind::entry) {
    throw Failure(text("the PTX has no kernel ", name), cudaErrorInvalidDeviceFunction);
  }
  return kernels_.emplace(name, parse_kernel(*this, symbol->source)).first->second;
}

const Allocation& Module::variable(std::string_view name, int device) {
  if (const auto found = variables_.find({name, device}); found != variables_.end()) return *found->second;
  const Symbol* symbol = find(name);
  if (symbol == nullptr || symbol->kind != Kind::global_variable) {
    throw Failure(text("the PTX has no variable ", name), cudaErrorInvalidSymbol);
  }
  Lexer lexer(symbol->source);
  const Declaration declaration = parse_declaration(lexer);
  const Allocation& allocation = allocate(declaration.size, device);
  variables_[{declaration.name, device}] = &allocation;
  std::memset(allocation.bytes, 0, allocation.size);
  if (lexer.accept("=")) {
    lexer.accept("{");
    for (std::size_t offset = 0; offset < allocation.size; offset += declaration.element_bytes) {
      const std::uint64_t value = initial_value(lexer, device);
      std::memcpy(allocation.bytes + offset, &value, declaration.element_bytes);
      if (!lexer.accept(",")) break;
    }
    lexer.accept("}");
  }
  lexer.expect(";");
  return allocation;
}

std::uint64_t Module::initial_value(Lexer& lexer, int device) {
  if (is_digit(lexer.peek().front()) || lexer.peek() == "-") return lexer.number();
  const bool generic = lexer.accept("generic");
  if (generic) lexer.expect("(");
  const std::uint64_t address = variable(lexer.next(), device).address;
  if (generic) lexer.expect(")");
  return address + (lexer.accept("+") ? lexer.number() : 0);
}

std::string Module::locate(const Origin& origin) const {
  const auto file = files_.find(origin.file);
  return file == files_.end() ? "" : text(file->second, ":", origin.line);
}

}  // namespace shardwright::emulator
