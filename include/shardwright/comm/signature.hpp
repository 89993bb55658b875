// SPDX-License-Identifier: MIT
// What ranks must agree on before anything is written. It is a plain value that can travel between
// processes, and becomes text only in an error.
#pragma once

#include "shardwright/core/digest.hpp"
#include "shardwright/layout/text.hpp"

namespace shardwright::detail {

class Signature {
 public:
  Dims shape;
  ElementType type = {Family::opaque, 0};  ///< of no bytes if the call has no elements
  std::uint64_t digest = 0;                ///< of all else that defines the call: layouts, a list or a config

  Signature() = default;
  /// In `name`, each `%` stands for the next of the values, `@` for `op`, and `#` for the layouts.
  Signature(const char* name, int first = 0, int second = 0, Op op = Op::none)
      : values_{first, second}, op_(op) {
    std::memcpy(name_, name,
                static_cast<std::size_t>(lesser(std::ssize(std::string_view(name)), most_chars)));
  }

  const char* name() const { return name_; }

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

  [[gnu::cold, gnu::noinline]] friend std::string to_text(const Signature& signature) {
    std::string out;
    const int* value = signature.values_;
    for (const char* at = signature.name_; *at != '\0'; ++at) {
      const char plain[] = {*at, '\0'};
      out += *at == '#' ? signature.layouts_text()
                        : text({*at == '%'   ? Word(*value++)
                                : *at == '@' ? to_text(signature.op_)
                                             : plain});
    }
    if (signature.type.bytes > 0) out += text({" of ", to_text(signature.type)});
    if (signature.shape.count > 0) out += text({", shape ", signature.shape});
    return out;
  }

 private:
  static constexpr Index most_chars = 39;
  static constexpr int most_words = 64;

  void add(Index word) {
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

}  // namespace shardwright::detail
