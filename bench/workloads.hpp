// SPDX-License-Identifier: MIT
// The redistribution that a workload's name stands for, with its input and its expected output.
#pragma once

#include <regex>
#include <stdexcept>

#include "measure.hpp"

namespace bench {

struct Box {
  long top = 0;
  long bottom = 0;
  long left = 0;
  long right = 0;

  long rows() const { return bottom - top; }
  long columns() const { return right - left; }
  long size() const { return rows() > 0 && columns() > 0 ? rows() * columns() : 0; }
  /// Where `part` begins in a row-major array of this box.
  long offset(const Box& part) const { return (part.top - top) * columns() + part.left - left; }
  Box operator&(const Box& other) const {
    return {std::max(top, other.top), std::min(bottom, other.bottom), std::max(left, other.left),
            std::min(right, other.right)};
  }
};

inline float value_at(long position) { return static_cast<float>(position % 65521); }

/// A name is `family/mesh/from-to[.shape]/size`, as in `redist/2x2/PS0-S1R/1MiB`. Every mesh axis has 2
/// ranks, and elements are floats. In the family `transpose`, each rank stores its output column by column.
struct Workload {
  using Placements = std::vector<std::string>;

  std::string name;
  std::string pair;
  std::string tag;
  Placements from;
  Placements to;
  long rows = 0;
  long columns = 0;
  bool transposed = false;

  explicit Workload(const std::string& text) : name(text), transposed(text.starts_with("transpose")) {
    std::smatch parts;
    if (!std::regex_match(text, parts, std::regex(R"(\w+/\w+/((\w+)-(\w+))\.?(\w*)/(4KiB|1MiB|64MiB))")))
      throw std::invalid_argument("no such workload: " + text);
    pair = parts[1];
    from = placements(parts[2]);
    to = placements(parts[3]);
    tag = parts[4];
    const long side = parts[5] == "4KiB" ? 32 : parts[5] == "1MiB" ? 512 : 4096;
    rows = tag == "uneven" ? side + 1 : tag == "narrow" ? side * side / 8 : side;
    columns = tag == "uneven" ? side - 1 : tag == "narrow" ? 8 : side;
  }

  int ranks() const { return 1 << from.size(); }

  /// The bits of a rank that are its coordinates on the source's axes with this placement.
  int mask(const std::string& placement) const {
    int bits = 0;
    for (const std::string& each : from) bits = bits << 1 | (each == placement ? 1 : 0);
    return bits;
  }

  Box box(const Placements& layout, int rank) const {
    Box held{0, rows, 0, columns};
    int bit = ranks();
    for (const std::string& placement : layout) {
      bit /= 2;
      if (placement[0] != 'S') continue;
      long& low = placement == "S0" ? held.top : held.left;
      long& high = placement == "S0" ? held.bottom : held.right;
      const long middle = low + (high - low + 1) / 2;
      ((rank & bit) != 0 ? low : high) = middle;
    }
    return held;
  }

  /// Partial terms are once and twice the value.
  void fill(float* in, int rank) const {
    const Box held = box(from, rank);
    const float factor = (rank & mask("P")) != 0 ? 2 : 1;
    for (long row = held.top; row < held.bottom; ++row)
      for (long column = held.left; column < held.right; ++column)
        *in++ = factor * value_at(row * columns + column);
  }

  bool is_right(const float* out, int rank) const {
    const Box held = box(to, rank);
    const float factor = mask("P") != 0 ? 3 : 1;
    for (long row = 0; row < held.rows(); ++row)
      for (long column = 0; column < held.columns(); ++column)
        if (out[transposed ? column * held.rows() + row : row * held.columns() + column] !=
            factor * value_at((held.top + row) * columns + held.left + column))
          return false;
    return true;
  }

 private:
  static Placements placements(const std::string& text) {
    Placements all;
    for (std::size_t at = 0; at < text.size(); at += all.back().size())
      all.push_back(text.substr(at, text[at] == 'S' ? 2 : 1));
    return all;
  }
};

}  // namespace bench
