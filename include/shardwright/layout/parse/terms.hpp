// SPDX-License-Identifier: MIT
// Splits text into names, numbers and bracketed arguments, whether its writer had C++ or Python in mind.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "shardwright/layout/parse/characters.hpp"

namespace shardwright::detail::parse {

/// `Shard<0>`, `Shard(0)` and `Shard 0` are the same term. A bare list has no name, and nor has a number.
struct Term {
  std::string_view typed;
  std::vector<Term> arguments = {};
  std::optional<Index> number = {};

  /// Case and underscores do not matter.
  std::string name() const {
    std::string out = number ? "" : lowered(typed);
    std::erase(out, '_');
    return out;
  }
  bool is_strided_shard() const { return name() == "stridedshard" || lowered(typed) == "_s"; }

  /// PyTorch's names for its arguments, in their order.
  std::vector<std::string> keywords() const {
    if (is_strided_shard()) return {"dim", "split_factor"};
    if (name() == "s" || name() == "shard") return {"dim"};
    if (name() == "p" || name() == "partial") return {"reduce_op"};
    return {};
  }
};

class TermReader {
 public:
  /// The text is normalized, and outlives the terms.
  static std::vector<Term> read(std::string_view plain) { return TermReader(plain).arguments_of({}, "", 0); }

 private:
  static constexpr int deepest = 12;

  explicit TermReader(std::string_view plain) : rest_(plain), next_(scan()), after_(scan()) {}

  static bool is_number(std::string_view token) { return !token.empty() && is_digit(token.back()); }

  /// A name, a number or one character; empty at the end. Namespaces say nothing here.
  std::string_view scan() {
    while (!(rest_ = trimmed(rest_)).empty()) {
      const std::string_view all = rest_;
      if (take_while(rest_, is_alpha).empty()) {
        rest_.remove_prefix(1);
        take_while(rest_, is_digit(all[0]) || all[0] == '-' ? is_digit : continues_character);
      } else if (const std::size_t joint = rest_.starts_with("::")  ? 2
                                           : rest_.starts_with('.') ? 1
                                                                    : 0;
                 joint > 0 && rest_.size() > joint && is_alpha(rest_[joint])) {
        rest_.remove_prefix(joint);
        continue;
      }
      return all.substr(0, all.size() - rest_.size());
    }
    return {};
  }
  std::string_view take() { return std::exchange(next_, std::exchange(after_, scan())); }
  bool at_separator() const { return next_ == "," || next_ == ";"; }

  /// Takes `keyword=`, and says which of the owner's arguments it names. PyTorch prints `split_factor` as
  /// `sf`.
  std::size_t place_of_keyword(const Term& owner) {
    const std::string_view keyword = take();
    take();
    const std::vector<std::string> known = owner.keywords();
    const auto found = std::ranges::find(known, lowered(keyword) == "sf" ? "split_factor" : lowered(keyword));
    if (found == known.end())
      refuse({owner.typed.empty() ? "a list" : in_quotes(owner.typed), " has no argument named ",
              in_quotes(keyword), known.empty() ? ". Leave the name out" : ". It has " + known[0],
              known.size() > 1 ? " and " + known[1] : "", "."});
    return static_cast<std::size_t>(found - known.begin());
  }

  /// Up to `closer`, which is empty for the end of the text. Commas are optional.
  std::vector<Term> arguments_of(const Term& owner, std::string_view closer, int depth) {
    if (depth > deepest) refuse({"brackets nest more than ", deepest, " deep."});
    std::map<std::size_t, Term> found;
    while (next_ != closer) {
      if (next_.empty()) refuse({"a closing ", in_quotes(closer), " is missing."});
      const std::size_t place = after_ == "=" ? place_of_keyword(owner) : found.size();
      if (found.contains(place))
        refuse({in_quotes(owner.typed), " is given ", owner.keywords()[place], " twice."});
      found[place] = term(depth);
      if (at_separator()) take();
    }
    take();
    std::vector<Term> all;
    for (auto& [place, argument] : found) {
      if (place != all.size())
        refuse({in_quotes(owner.typed), " is not given ", owner.keywords()[all.size()], "."});
      all.push_back(std::move(argument));
    }
    return all;
  }

  Term term(int depth) {
    if (is_number(next_)) return {next_, {}, number_of(take())};
    if (at_separator()) refuse({"nothing stands before a ", in_quotes(next_), "."});
    if (next_.empty()) refuse({"a value is missing at the end."});
    if (!is_alpha(next_[0]) && closer_of(next_[0]) == 0) refuse({in_quotes(next_), " is not expected here."});
    Term found{is_alpha(next_[0]) ? take() : std::string_view()};
    if (is_number(next_)) {
      found.arguments.push_back(term(depth));
    } else if (const char closer = next_.empty() ? '\0' : closer_of(next_[0]); closer != 0) {
      take();
      found.arguments = arguments_of(found, {&closer, 1}, depth + 1);
      if (next_ == "{" && after_ == "}") take(), take();  // a C++ value: Shard<0>{}
    }
    return found;
  }

  std::string_view rest_;
  std::string_view next_;
  std::string_view after_;
};

}  // namespace shardwright::detail::parse
