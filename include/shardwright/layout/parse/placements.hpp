// SPDX-License-Identifier: MIT
// Reads a sharding: the reverse of layout/text.hpp, and PyTorch's spellings too.
#pragma once

#include "shardwright/layout/holders.hpp"
#include "shardwright/layout/layout.hpp"
#include "shardwright/layout/parse/terms.hpp"

namespace shardwright::detail::parse {

/// Its arguments, which must be `count` numbers, or one or more if that is -1.
inline std::vector<Index> numbers_of(const Term& term, int count, const std::string& example) {
  std::vector<Index> numbers;
  for (const Term& argument : term.arguments)
    if (argument.number) numbers.push_back(*argument.number);
  if (numbers.size() != term.arguments.size() || (count < 0 ? numbers.empty() : std::ssize(numbers) != count))
    refuse({in_quotes(term.typed), " is written as ", example, "."});
  return numbers;
}

inline SegmentRule read_rule(const Term& term) {
  const char* const names[] = {"chunks",  "units",       "repeated", "sizes",
                               "weights", "blockcyclic", "strided",  "heldby"};
  const auto* const found = std::ranges::find(names, term.name());
  const std::string typed(term.typed);
  if (found == std::end(names))
    refuse({term.number ? typed : in_quotes(typed),
            " is not a cut. A Shard has one dimension, and perhaps one of Chunks, Units, Repeated, Sizes, "
            "Weights, BlockCyclic, Strided, HeldBy and Segments."});
  const auto rule = static_cast<Rule>(found - names);
  if (rule == Rule::chunks) return numbers_of(term, 0, "Chunks"), SegmentRule{};
  if (rule == Rule::sizes || rule == Rule::weights)
    return stated_rule(rule, numbers_of(term, -1, typed + "<1, 3>"));
  if (rule == Rule::held_by) return holders_rule(numbers_of(term, -1, typed + "<0, 3>"));
  return unit_rule(rule, numbers_of(term, 1, typed + "<2>")[0]);
}

inline Cut read_cut(const Term& term) {
  if (term.name() != "segments") return single(read_rule(term));
  Cut cut;
  for (const Term& segment : term.arguments) {
    const std::vector<Term>& parts = segment.arguments;
    const Index extent = parts.empty() ? -1 : parts[0].number.value_or(-1);
    if (segment.name() != "segment" || parts.size() > 2 || extent < 0) break;
    cut.push_back(parts.size() == 2 ? read_rule(parts[1]) : SegmentRule{}).extent = extent;
  }
  if (cut.empty() || cut.size() != std::ssize(term.arguments))
    refuse({"Segments takes one or more of Segment<extent> and Segment<extent, cut>."});
  return cut;
}

inline Placement read_shard(const Term& term) {
  const std::vector<Term>& parts = term.arguments;
  Cut cut = single({});
  if (term.is_strided_shard()) {
    cut = single(unit_rule(Rule::strided, numbers_of(term, 2, "_StridedShard(dim, split_factor)")[1]));
  } else if (parts.empty() || parts.size() > 2 || !parts[0].number) {
    refuse({in_quotes(term.typed), " needs a tensor dimension, as in Shard(0) or S0."});
  } else if (parts.size() == 2) {
    cut = read_cut(parts[1]);
  }
  const Index dim = parts[0].number.value_or(0);
  if (dim < -max_dims || dim >= max_dims)
    fail<ShapeError>({"a tensor has no dimension ", dim, "; it has at most ", max_dims, ", counted from 0."});
  return Placement::shard(static_cast<int>(dim), std::move(cut));
}

inline Op op_named(std::string_view name) {
  const std::pair<std::string_view, Op> ops[] = {
      {"sum", Op::sum},         {"avg", Op::avg},      {"mean", Op::avg}, {"max", Op::max},
      {"product", Op::product}, {"prod", Op::product}, {"min", Op::min}};
  for (const auto& [known, op] : ops)
    if (name == known) return op;
  return Op::none;
}

/// `P`, `Pmax`, `Partial("avg")` or `PartialOf<Min>`. It is Op::none if the term has another name.
inline Op read_partial(const Term& term) {
  const std::string name = term.name();
  for (const std::string_view prefix : {"p", "partial", "partialof"}) {
    if (!name.starts_with(prefix)) continue;
    const std::string_view suffix = std::string_view(name).substr(prefix.size());
    if (!suffix.empty() && op_named(suffix) == Op::none) continue;
    if (term.arguments.empty()) return suffix.empty() ? Op::sum : op_named(suffix);
    const Term& argument = term.arguments[0];
    if (!suffix.empty() || term.arguments.size() > 1 || !argument.arguments.empty() ||
        op_named(argument.name()) == Op::none)
      refuse({in_quotes(term.typed), " takes one reduction: sum, avg, max, min or product."});
    return op_named(argument.name());
  }
  return Op::none;
}

inline Placement read_placement(const Term& term) {
  const std::string name = term.name();
  if (name == "s" || name == "shard" || name == "stridedshard") return read_shard(term);
  if (name == "r" || name == "replicate" || name == "replicated")
    return numbers_of(term, 0, "R or Replicate(), once for each mesh axis"), Placement{};
  if (name == "onlyat")
    return Placement::only_at(
        static_cast<int>(std::clamp<Index>(numbers_of(term, 1, "only at 0")[0], -1, max_ranks)));
  if (const Op op = read_partial(term); op != Op::none) return Placement::partial(op);
  refuse({term.number          ? text({"the number ", *term.number})
          : term.typed.empty() ? "an inner list"
                               : in_quotes(term.typed),
          " is not a placement. Those are Shard(dim) or S0, Replicate or R, and Partial or P."});
}

/// `RS0`, as DTensor prints placements, is R and then S0. Other terms stay as they are.
inline std::vector<Term> spelt_out(std::vector<Term>&& terms) {
  std::vector<Term> all;
  for (Term& term : terms) {
    const std::string initials = lowered(term.typed);
    std::size_t first = static_cast<std::size_t>(
        std::ranges::find_if(initials, [](char c) { return c != 'r' && c != 'p'; }) - initials.begin());
    const std::string_view last = std::string_view(initials).substr(first);
    if (first > 0 && last.empty()) --first;
    if (!last.empty() && last != "s" && last != "_s") first = 0;
    for (std::size_t i = 0; i < first; ++i) all.push_back({term.typed.substr(i, 1)});
    term.typed.remove_prefix(first);
    all.push_back(std::move(term));
  }
  return all;
}

/// Dimensions may still count from the end. @pre The text is normalized.
inline Layout read_sharding(std::string plain, const Grid& grid) {
  for (std::size_t at = 0; (at = plain.find("only at", at)) != std::string::npos;) plain[at + 4] = '_';
  std::vector<Term> terms = TermReader::read(plain);
  while (terms.size() == 1 && (terms[0].typed.empty() || terms[0].name() == "sharding"))
    terms = std::vector(std::move(terms[0].arguments));
  Layout layout(grid);
  if (!terms.empty() && terms.back().name() == "cutorder") {
    const std::vector<Index> order = numbers_of(terms.back(), -1, "CutOrder<1, 0>");
    if (!std::is_permutation(order.begin(), order.end(), layout.order, layout.order + grid.axes))
      fail<ShapeError>({"CutOrder must name each mesh axis from 0 to ", grid.axes - 1, " once."});
    std::ranges::transform(order, layout.order, [](Index axis) { return static_cast<int>(axis); });
    terms.pop_back();
  }
  int count = 0;
  for (const Term& term : spelt_out(std::move(terms)))
    layout.on[static_cast<int>(lesser(count++, grid.axes - 1))] = read_placement(term);
  if (count != grid.axes)
    fail<ShapeError>({"it needs one placement for each mesh axis, so ", grid.axes, ", and has ", count,
                      ". Use R to fill."});
  return layout;
}

}  // namespace shardwright::detail::parse
