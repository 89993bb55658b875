// SPDX-License-Identifier: MIT
#include "ptx/parser.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <string>
#include <unordered_map>
#include <utility>

#include "ptx/control_instructions.hpp"
#include "ptx/declaration.hpp"
#include "ptx/module.hpp"
#include "ptx/statement.hpp"
#include "ptx/symbols.hpp"

namespace shardwright::emulator {
namespace {

std::string demangle(std::string_view name) {
  std::string result(name);
  if (char* readable = abi::__cxa_demangle(result.c_str(), nullptr, nullptr, nullptr)) {
    result = readable;
    std::free(readable);
  }
  return result;
}

Failure invalid(const std::string& message) { return Failure(message, cudaErrorInvalidPtx); }

/// Parses one function body into the kernel. A call expands the callee with a parser of its own.
class BodyParser {
 public:
  BodyParser(Kernel& kernel, Symbols& symbols, Origin& origin, std::string_view source, int call_depth)
      : kernel_(kernel), symbols_(symbols), origin_(origin), lexer_(source), call_depth_(call_depth) {}

  void parse_entry() {
    kernel_.name = demangle(lexer_.next());
    symbols_.open_scope(true);
    for (const Declaration& parameter : parse_parameters())
      symbols_.declare_variable(parameter, Space::parameter);
    while (!lexer_.accept("{")) {
      const std::string_view directive = lexer_.next();
      if (directive == ".maxntid" || directive == ".reqntid") {
        kernel_.max_threads = static_cast<unsigned>(lexer_.number());
        while (lexer_.accept(",")) kernel_.max_threads *= static_cast<unsigned>(lexer_.number());
      } else if (directive == ".minnctapersm") {
        kernel_.least_blocks = static_cast<unsigned>(lexer_.number());
      } else if (directive == ".maxnreg") {
        lexer_.number();
      } else {
        throw invalid(text("unknown directive ", directive));
      }
    }
    parse_body();
    emit({.execute = exit_thread});
  }

 private:
  static constexpr int max_call_depth = 32;
  static constexpr std::string_view return_label = "<return>";

  /// The labels of one pair of braces, and the branches in it that have no target yet.
  struct LabelScope {
    std::unordered_map<std::string_view, std::size_t> labels;
    std::vector<std::pair<std::size_t, std::string_view>> branches;
  };

  /// The callee's parameters are the very variables that the caller filled.
  void parse_function(const std::vector<Binding>& results, const std::vector<Binding>& arguments) {
    symbols_.open_scope(true);
    bind_parameters(results);
    lexer_.next();
    bind_parameters(arguments);
    lexer_.accept(".noreturn");
    lexer_.expect("{");
    parse_body();
  }

  std::vector<Declaration> parse_parameters() {
    std::vector<Declaration> parameters;
    if (!lexer_.accept("(")) return parameters;
    while (!lexer_.accept(")")) {
      lexer_.expect(".param");
      parameters.push_back(parse_declaration(lexer_));
      lexer_.accept(",");
    }
    return parameters;
  }

  void bind_parameters(const std::vector<Binding>& bindings) {
    const std::vector<Declaration> parameters = parse_parameters();
    if (parameters.size() != bindings.size()) throw invalid("a call does not match its function");
    for (std::size_t index = 0; index < bindings.size(); ++index) {
      symbols_.bind(parameters[index].name, bindings[index]);
    }
  }

  void parse_body() {
    label_scopes_.emplace_back();
    while (!label_scopes_.empty()) {
      const std::string_view token = lexer_.next();
      if (token == "{") {
        symbols_.open_scope(false);
        label_scopes_.emplace_back();
      } else if (token == "}") {
        close_scope();
      } else if (token.front() == '.') {
        parse_directive(token);
      } else if (token == "@") {
        origin_.leads = true;
        parse_guarded_instruction();
      } else if (token == ";") {
        continue;
      } else if (lexer_.accept(":")) {
        parse_label(token);
      } else {
        origin_.leads = true;
        parse_instruction(token);
      }
    }
  }

  void close_scope() {
    symbols_.close_scope();
    LabelScope scope = std::move(label_scopes_.back());
    label_scopes_.pop_back();
    if (label_scopes_.empty()) scope.labels[return_label] = kernel_.code.size();
    for (const auto& [branch, label] : scope.branches) {
      if (const auto target = scope.labels.find(label); target != scope.labels.end()) {
        aim(branch, target->second);
      } else if (label_scopes_.empty()) {
        throw invalid(text("unknown label ", label));
      } else {
        label_scopes_.back().branches.emplace_back(branch, label);
      }
    }
  }

  void parse_label(std::string_view label) {
    if (!lexer_.accept(".branchtargets")) {
      label_scopes_.back().labels[label] = kernel_.code.size();
      return;
    }
    do {
      branch_tables_[label].push_back(lexer_.next());
    } while (lexer_.accept(","));
    lexer_.expect(";");
  }

  void parse_directive(std::string_view directive) {
    if (directive == ".loc") {
      origin_.file = static_cast<std::uint32_t>(lexer_.number());
      origin_.line = static_cast<std::uint32_t>(lexer_.number());
      const std::string_view rest = lexer_.skip_past('\n');
      // Every __syncwarp() would otherwise be at one line of the toolkit's.
      if (const std::size_t caller = rest.find("inlined_at");
          caller != std::string_view::npos && lexer_.peek() == "bar.warp.sync") {
        Lexer place(rest.substr(caller));
        place.expect("inlined_at");
        origin_.file = static_cast<std::uint32_t>(place.number());
        origin_.line = static_cast<std::uint32_t>(place.number());
      }
      return;
    }
    if (directive == ".pragma") {
      Lexer pragma = lexer_;
      if (pragma.accept("\"") && pragma.accept("used_bytes_mask")) used_bytes_ = pragma.number();
      lexer_.skip_past(';');
      return;
    }
    if (directive == ".reg") {
      parse_registers();
    } else if (directive == ".shared") {
      symbols_.declare_variable(parse_declaration(lexer_), Space::shared);
    } else if (directive == ".local" || directive == ".param") {
      symbols_.declare_variable(parse_declaration(lexer_), Space::local);
    } else {
      throw invalid(text("unknown directive ", directive));
    }
    lexer_.expect(";");
  }

  void parse_registers() {
    const std::string_view type = lexer_.next();
    if (!parse_type(type.substr(1))) throw invalid(text("unknown register type ", type));
    do {
      const std::string_view name = lexer_.next();
      if (lexer_.accept("<")) {
        symbols_.declare_registers(name, lexer_.number());
        lexer_.expect(">");
      } else {
        symbols_.declare_register(name);
      }
    } while (lexer_.accept(","));
  }

  /// A guard becomes a branch around its instruction, so that no other handler has to look for one.
  void parse_guarded_instruction() {
    const bool negated = lexer_.accept("!");
    const Slot predicate = symbols_.resolve(lexer_.next()).slot;
    const std::string_view word = lexer_.next();
    origin_.opcode = "bra";
    if (word == "bra" || word == "bra.uni") {
      emit_branch({.execute = negated ? branch_unless : branch_if, .operands = {predicate}}, lexer_.next());
      return;
    }
    const std::size_t guard = emit({.execute = negated ? branch_if : branch_unless, .operands = {predicate}});
    parse_instruction(word);
    aim(guard, kernel_.code.size());
  }

  void parse_instruction(std::string_view word) {
    origin_.opcode = word;
    if (word == "bra" || word == "bra.uni") {
      emit_branch({.execute = branch}, lexer_.next());
    } else if (word == "brx.idx" || word == "brx.idx.uni") {
      parse_indexed_branch();
    } else if (word == "call" || word == "call.uni") {
      parse_call();
    } else if (word == "exit" || (word == "ret" && call_depth_ == 0)) {
      emit({.execute = exit_thread});
    } else if (word == "ret") {
      emit_branch({.execute = branch}, return_label);
    } else if (word == "trap") {
      emit({.execute = trap});
    } else {
      Statement statement(word);
      if (lexer_.peek() != ";") parse_operands(statement);
      const Instruction instruction = decode_statement(statement);
      const std::uint64_t used_bytes = std::exchange(used_bytes_, 0);
      if (used_bytes != 0 && statement.opcode() == "ld" && instruction.count > 1) {
        emit_used_elements(instruction, used_bytes);
      } else {
        emit(instruction);
      }
    }
    lexer_.expect(";");
  }

  /// nvcc may widen a vector load past the end of a variable, and then says which bytes the program asked
  /// for.
  void emit_used_elements(const Instruction& load, std::uint64_t used_bytes) {
    const unsigned width = load.type.bytes();
    for (unsigned element = 0; element < load.count; ++element) {
      if ((used_bytes >> element * width) % (1U << width) == 0) continue;
      Instruction single = load;
      single.count = 1;
      single.operands = {load.operands.at(element), load.operands.at(load.count)};
      single.offset += std::int64_t{element} * width;
      emit(single);
    }
  }

  void parse_indexed_branch() {
    const Slot index = symbols_.resolve(lexer_.next()).slot;
    lexer_.expect(",");
    const std::vector<std::string_view>& targets = branch_tables_[lexer_.next()];
    emit({.execute = branch_indexed,
          .operands = {index},
          .offset = static_cast<std::int64_t>(targets.size())});
    for (const std::string_view target : targets) emit_branch({.execute = branch}, target);
  }

  void parse_call() {
    const std::vector<Binding> results = parse_call_list();
    lexer_.accept(",");
    const std::string_view name = lexer_.next();
    lexer_.accept(",");
    const std::vector<Binding> arguments = parse_call_list();

    if (const Module::Symbol* callee = kernel_.module->find(name);
        callee != nullptr && callee->kind == Module::Kind::function) {
      if (call_depth_ == max_call_depth) throw invalid(text("recursion through ", demangle(name)));
      BodyParser(kernel_, symbols_, origin_, callee->source, call_depth_ + 1)
          .parse_function(results, arguments);
    } else if (name == "__assertfail" && arguments.size() >= 3) {
      emit(
          {.execute = fail_assertion, .operands = {arguments[0].slot, arguments[1].slot, arguments[2].slot}});
    } else {
      throw invalid(text("call of unknown function ", demangle(name)));
    }
  }

  std::vector<Binding> parse_call_list() {
    std::vector<Binding> bindings;
    if (!lexer_.accept("(")) return bindings;
    while (!lexer_.accept(")")) {
      bindings.push_back(symbols_.resolve(lexer_.next()));
      lexer_.accept(",");
    }
    return bindings;
  }

  void parse_operands(Statement& statement) {
    do {
      if (lexer_.accept("[")) {
        parse_address(statement);
      } else if (lexer_.accept("{")) {
        do {
          statement.operands.push_back(parse_value(statement));
        } while (lexer_.accept(","));
        lexer_.expect("}");
      } else {
        do {
          statement.operands.push_back(parse_value(statement));
        } while (lexer_.accept("|"));
      }
      if (statement.first_operand_size == 0) statement.first_operand_size = statement.operands.size();
    } while (lexer_.accept(","));
  }

  void parse_address(Statement& statement) {
    const Binding base = is_digit(lexer_.peek().front()) ? Binding{symbols_.constant(lexer_.number())}
                                                         : symbols_.resolve(lexer_.next());
    statement.operands.push_back(base.slot);
    statement.variable_space = base.space;
    statement.variable = base.region;
    if (lexer_.accept("+") || lexer_.peek() == "-") {
      statement.instruction.offset = static_cast<std::int64_t>(lexer_.number());
    }
    lexer_.expect("]");
  }

  Slot parse_value(const Statement& statement) {
    if (lexer_.accept("!")) return emit_helper("not.pred", {symbols_.resolve(lexer_.next()).slot});
    if (lexer_.peek() == "-" || is_digit(lexer_.peek().front()))
      return symbols_.constant(parse_literal(statement));
    const Slot slot = symbols_.resolve(lexer_.next()).slot;
    return lexer_.accept("+") ? emit_helper("add.u64", {slot, symbols_.constant(lexer_.number())}) : slot;
  }

  /// A decimal or `0d` literal is a double, which takes the type of the instruction.
  std::uint64_t parse_literal(const Statement& statement) {
    Lexer ahead = lexer_;
    const bool negative = ahead.accept("-");
    const std::string_view token = ahead.next();
    double value = 0;
    if (token.starts_with("0d") || token.starts_with("0D")) {
      value = std::bit_cast<double>(Lexer(token).number());
    } else if (token.find('.') != std::string_view::npos) {
      value = std::stod(std::string(token));
    } else {
      return lexer_.number();
    }
    lexer_ = ahead;
    const Type type = statement.last_type().value_or(Type{});
    return encode(type.is_float() ? type.format : float64, negative ? -value : value);
  }

  /// Computes an operand that is an expression, and returns the slot of the result.
  Slot emit_helper(std::string_view word, std::initializer_list<Slot> sources) {
    Statement statement(word);
    statement.operands = sources;
    statement.operands.insert(statement.operands.begin(), symbols_.fresh_slot());
    emit(decode_statement(statement));
    return statement.operands.front();
  }

  std::size_t emit(const Instruction& instruction) {
    kernel_.code.push_back(instruction);
    kernel_.origins.push_back(origin_);
    origin_.leads = false;
    return kernel_.code.size() - 1;
  }

  void emit_branch(const Instruction& instruction, std::string_view label) {
    label_scopes_.back().branches.emplace_back(emit(instruction), label);
  }

  void aim(std::size_t branch, std::size_t target) {
    kernel_.code[branch].offset = static_cast<std::int64_t>(target) - static_cast<std::int64_t>(branch);
  }

  Kernel& kernel_;
  Symbols& symbols_;
  Origin& origin_;
  Lexer lexer_;
  int call_depth_;
  /// From the pragma before the next instruction; 0 if there is none.
  std::uint64_t used_bytes_ = 0;
  std::vector<LabelScope> label_scopes_;
  std::unordered_map<std::string_view, std::vector<std::string_view>> branch_tables_;
};

}  // namespace

Kernel parse_kernel(Module& module, std::string_view source) {
  Kernel kernel;
  kernel.module = &module;
  Symbols symbols(kernel);
  Origin origin;
  try {
    BodyParser(kernel, symbols, origin, source, 0).parse_entry();
  } catch (const Failure& failure) {
    throw Failure(text(failure.what(), "\n  in ", kernel.name, " ", module.locate(origin)), failure.code);
  }
  symbols.finish();
  return kernel;
}

}  // namespace shardwright::emulator
