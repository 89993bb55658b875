// SPDX-License-Identifier: MIT
// The arithmetic of a small all-reduce among many threads. A tree would add the terms in another order than
// every other back end does. So running totals pass from each group of ranks to the next, unrounded.
#pragma once

#include <cstring>

#include "shardwright/core/reduction.hpp"

namespace shardwright::detail::threads {

/// `A` is an Arithmetic that reduces.
template <class A>
class RunningTotals {
  using T = typename A::Element;
  using Total = Accumulator<T>;

 public:
  /// They lie at `totals`, and go on from those at `earlier` unless that is null.
  RunningTotals(std::byte* totals, const std::byte* earlier, Index count)
      : totals_(totals), earlier_(earlier), count_(count) {}

  void add(const std::byte* terms) {
    for (Index i = 0; i < count_; ++i) {
      const auto term = static_cast<Total>(load<T>(terms, i));
      store(i, earlier_ == nullptr ? term : reduce_pair<A::reduction>(load<Total>(earlier_, i), term));
    }
    earlier_ = totals_;
  }

  /// Leaves elements in place of the totals.
  void finish([[maybe_unused]] int divisor) {
    for (Index i = 0; i < count_; ++i) {
      auto total = load<Total>(totals_, i);
      if constexpr (A::averages)
        if (divisor != 1) total = divide(total, divisor);
      store(i, static_cast<T>(total));
    }
  }

 private:
  template <class Value>
  static Value load(const std::byte* values, Index i) {
    Value value;
    std::memcpy(static_cast<void*>(&value), values + i * Index{sizeof(Value)}, sizeof(Value));
    return value;
  }
  template <class Value>
  void store(Index i, const Value& value) {
    std::memcpy(totals_ + i * Index{sizeof(Value)}, &value, sizeof(Value));
  }

  const KeepSubnormals subnormals_{true};
  std::byte* totals_;
  const std::byte* earlier_;
  Index count_;
};

}  // namespace shardwright::detail::threads
