// SPDX-License-Identifier: MIT
// Where the rows that a host kernel writes come from: a copy, a reduction or a weighted sum.
// Each can prefetch for a later part of a row. They are read by the functions of lines.inc.
#pragma once

#include <span>

#include "shardwright/core/job.hpp"
#include "shardwright/core/reduction.hpp"
#include "shardwright/kernels/host/vector.hpp"

namespace shardwright::detail::host {

/// The two innermost loops of a job. Operands' strides 0 and 1 go with them.
struct Plane {
  Index columns = 0;
  Index rows = 0;
  bool stream = false;  ///< the targets are too large to stay in cache
};

enum class Stores {
  cached,
  in_place,  ///< too large for the cache, but to lines that have just been read
  streamed,
  first_streamed,  ///< and the other targets through the cache
};

/// Streamed stores are slower if they keep changing between targets, so each target gets this much in turn.
inline constexpr Index burst_bytes = 1024;

struct Rows {
  Index first;
  Index end;
};

using Operands = std::span<const Operand>;

[[gnu::always_inline]] inline std::byte* row_of(const Operand& operand, Index row) {
  return operand.data + row * operand.stride[1];
}

/// How far ahead of its reads a streaming kernel prefetches: along a long row, or else into a later row. Data
/// that is in cache is read faster without.
class Lookahead {
 public:
  static constexpr Index ahead_bytes = 4096;

  explicit Lookahead(Index row_bytes)
      : rows_(row_bytes > long_row_bytes ? 0 : ceil_div(ahead_bytes, row_bytes)),
        bytes_(rows_ == 0 ? ahead_bytes : 0) {}
  Index distance(const Operand& source) const { return rows_ * source.stride[1] + bytes_; }

 private:
  static constexpr Index long_row_bytes = 16384;

  Index rows_;
  Index bytes_;
};

/// Whether the processor has vectors for the totals of `T`.
template <class T, Op Reduction>
inline constexpr bool has_vectors =
    (std::is_arithmetic_v<T> && sizeof(T) <= 8) || small_float<T> == Family::ieee ||
    small_float<T> == Family::bfloat || (ComplexLike<T> && sizeof(T) <= 16 && Reduction == Op::sum);

struct Copied {
  static constexpr bool is_wide = true;  ///< it gains from wider vectors

  const std::byte* data;
  Index stride;
  Index ahead;

  template <Index Size>
  [[gnu::always_inline]] void prefetch(Index row, Index at) const {
    host::prefetch<Size>(data + row * stride + at, ahead);
  }
};

/// The terms are reduced in order, in registers, and converted once.
template <class T, Op Reduction, bool Divides>
struct Reduced {
  static constexpr bool is_wide = has_vectors<T, Reduction>;

  Operands terms;
  int divisor = 1;
  Lookahead ahead = Lookahead(INT64_MAX);

  template <Index Size>
  [[gnu::always_inline]] void prefetch(Index row, Index at) const {
    for (const Operand& term : terms) host::prefetch<Size>(row_of(term, row) + at, ahead.distance(term));
  }
};

/// One row. While it is read, the rows of the next sum are fetched.
template <class T>
struct WeightedSum {
  static constexpr bool is_wide = has_vectors<T, Op::sum>;

  const std::byte* const* rows;
  const Accumulator<T>* weights;
  int terms;
  const std::byte* const* next_rows = nullptr;
  int next_terms = 0;

  template <Index Size>
  [[gnu::always_inline]] void prefetch(Index, Index at) const {
    for (int term = 0; term < next_terms; ++term) host::prefetch<Size, true>(next_rows[term], at);
  }
};

}  // namespace shardwright::detail::host
