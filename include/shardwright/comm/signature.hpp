// SPDX-License-Identifier: MIT
// What ranks must agree on before anything is written, and how two of them find that they do not. Ranks are
// named as the whole mesh numbers them.
#pragma once

#include "shardwright/comm/options.hpp"
#include "shardwright/core/digest.hpp"
#include "shardwright/layout/text.hpp"

namespace shardwright::detail {

/// A plain value that can travel between processes, and becomes text only in an error.
class Signature {
 public:
  Dims shape;
  ElementType type = {Family::opaque, 0};  ///< of no bytes if the call has no elements
  std::uint64_t digest = 0;                ///< of all else that defines the call: layouts, a list or a config

  Signature() = default;
  /// In `name`, each `%` stands for the next of the values, `@` for `op`, and `#` for the layouts.
  Signature(const char* name, int first = 0, int second = 0, Op op = Op::none)
      : values_{first, second}, op_(op) {
    std::string_view(name).copy(name_, most_chars);
  }

  const char* name() const { return name_; }
  Signature of(const ElementType& element, const Dims& extents) const {
    Signature call = *this;
    call.type = element;
    call.shape = extents;
    return call;
  }

  /// Two layouts on one mesh. All their values go into the digest, and as many as fit are kept for printing.
  [[gnu::noinline]] void add_layouts(const Layout& from, const Layout& to) {
    add(from.grid.axes);
    for (int axis = 0; axis < from.grid.axes; ++axis) add(from.grid.extent[axis]);
    for (const Layout* layout : {&from, &to}) for_each_value(*layout, [this](Index value) { add(value); });
  }

  friend bool operator==(const Signature& a, const Signature& b) {
    return a.digest == b.digest && a.shape == b.shape && a.type == b.type && a.op_ == b.op_ &&
           a.values_[0] == b.values_[0] && a.values_[1] == b.values_[1] &&
           std::memcmp(a.name_, b.name_, sizeof(name_)) == 0;
  }

  /// Of all that `==` compares.
  std::uint64_t hash() const {
    std::uint64_t all = digest_of(name_, digest);
    for (const Index value : {Index{values_[0]}, Index{values_[1]}, static_cast<Index>(op_),
                              Index{type.bytes}, static_cast<Index>(type.family), Index{shape.count}})
      all = digest_of_number(value, all);
    for (int dim = 0; dim < shape.count; ++dim) all = digest_of_number(shape[dim], all);
    return all;
  }

  [[gnu::cold, gnu::noinline]] friend std::string to_text(const Signature& signature) {
    std::string out;
    const int* value = signature.values_;
    for (const char* at = signature.name_; *at != '\0'; ++at) {
      const char plain[] = {*at, '\0'};
      const Word word = *at == '%' ? Word(*value++) : *at == '@' ? to_text(signature.op_) : plain;
      out += *at == '#' ? signature.layouts_text() : text({word});
    }
    if (signature.type.bytes > 0) out += text({" of ", to_text(signature.type)});
    if (signature.shape.count > 0) out += text({", shape ", signature.shape});
    return out;
  }

 private:
  static constexpr std::size_t most_chars = 39;
  static constexpr int most_words = 64;

  [[gnu::noinline]] void add(Index word) {
    digest = digest_of_number(word, digest);
    if (word_count_ < most_words) words_[word_count_] = word;
    word_count_ += word_count_ <= most_words ? 1 : 0;
  }

  [[gnu::cold]] std::string layouts_text() const {
    if (word_count_ > most_words) return "between shardings that are too long to quote";
    const Index* next = words_;
    Dims mesh{static_cast<int>(*next++)};
    for (int axis = 0; axis < mesh.count; ++axis) mesh[axis] = *next++;
    const std::string from = to_text(layout_from_values(Grid(mesh), next));
    return text({from, " -> ", to_text(layout_from_values(Grid(mesh), next)), " on mesh ", mesh});
  }

  char name_[most_chars + 1] = {};
  int values_[2] = {};
  Op op_ = Op::none;
  int word_count_ = 0;
  Index words_[most_words] = {};
};

inline constexpr const char* same_calls = " Every rank must make the same calls in the same order.";

[[gnu::cold]] inline std::string mismatch_text(int rank, const Signature& own, int peer,
                                               const Signature& theirs) {
  const std::string call = to_text(own);
  const std::string their_call = to_text(theirs);
  return text({"ranks disagree: rank ", rank, " calls ", call, ", but rank ", peer, " calls ", their_call,
               call == their_call ? " with other shardings, or on another list, config or routing." : ".",
               same_calls});
}

[[gnu::cold]] inline std::string skipped_text(int rank, const std::string& call, int ahead) {
  return text({"ranks disagree: rank ", rank, " calls ", call, ", but rank ", ahead,
               " is a call ahead: it refused its arguments, or made a call that needs no peers.",
               same_calls});
}

[[gnu::cold]] inline std::string count_mismatch_text(int sender, Index sent, int receiver, Index expected,
                                                     const char* unit) {
  return text({"ranks disagree: rank ", sender, " sends ", sent, " ", unit, " to rank ", receiver,
               ", which expects ", expected, ". Exchange the counts first."});
}

/// The elements that a rank sends to one peer, and receives from it.
struct Traffic {
  Index sent = 0;
  Index received = 0;
};

/// The settings on which the messages of a staged call depend.
struct Staging {
  Index bytes = 0;
  bool native_collectives = true;
  bool ordered_reductions = true;
  bool eager = true;

  friend bool operator==(const Staging&, const Staging&) = default;
  friend std::string to_text(const Staging& staging) {
    return text({"staging_bytes ", staging.bytes, " and native_collectives ",
                 staging.native_collectives ? "true" : "false",
                 staging.ordered_reductions ? "" : ", without ordered_reductions",
                 staging.eager ? "" : ", without eager"});
  }
};

inline Staging staging_of(const Options& options, bool ordered_reductions = true) {
  return {options.staging_bytes, options.native_collectives, ordered_reductions, options.eager};
}

/// What a rank tells a peer that cannot read its memory, before either writes anything.
struct CallHeader {
  Traffic traffic;
  Staging staging;
  Signature signature;
};

/// Why two ranks cannot go on with their calls of those numbers; empty if they agree.
inline std::string disagreement(int rank, std::uint64_t call, const CallHeader& own, int peer,
                                std::uint64_t their_call, const CallHeader& theirs) {
  if (their_call > call) return skipped_text(rank, to_text(own.signature), peer);
  if (their_call < call) return skipped_text(peer, to_text(theirs.signature), rank);
  if (theirs.signature != own.signature) return mismatch_text(rank, own.signature, peer, theirs.signature);
  if (theirs.staging != own.staging)
    return text({"ranks disagree on Options: in ", to_text(own.signature), ", rank ", rank, " has ",
                 to_text(own.staging), ", but rank ", peer, " has ", to_text(theirs.staging), "."});
  if (theirs.traffic.sent != own.traffic.received)
    return count_mismatch_text(peer, theirs.traffic.sent, rank, own.traffic.received, "elements");
  if (theirs.traffic.received != own.traffic.sent)
    return count_mismatch_text(rank, own.traffic.sent, peer, theirs.traffic.received, "elements");
  return {};
}

}  // namespace shardwright::detail
