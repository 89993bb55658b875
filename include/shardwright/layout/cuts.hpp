// SPDX-License-Identifier: MIT
// The ways in which a Shard can cut its dimension. Every size is a constant, or `dyn` and given at run time.
#pragma once

#include <tuple>
#include <vector>

#include "shardwright/layout/cut_rule.hpp"

namespace shardwright {
namespace detail {

/// A size that takes no room if it is a constant. A `dyn` one has no default, so it cannot be forgotten.
template <Index N, Index Least>
struct Size {
  static_assert(N >= Least,
                "a cut's unit, block or number of pieces is 1 or more, and a segment's extent 0 or more.");
  constexpr Index value() const { return N; }
};
template <Index Least>
struct Size<dyn, Least> {
  constexpr Size(Index size) : size_(size) {}
  constexpr Index value() const { return size_; }

 private:
  Index size_;
};

template <Rule R, Index N>
struct UnitCut : Size<N, 1> {
  using Size<N, 1>::Size;
  constexpr SegmentRule rule() const { return unit_rule(R, this->value()); }
};

template <Rule R, Index... N>
struct StatedCut {
  // The check is not the class's, since clang makes `Sizes<>` while it deduces `Sizes{1, 2}` in a template.
  constexpr SegmentRule rule() const {
    static_assert(sizeof...(N) > 0 && ((N >= 0) && ...),
                  "Sizes and Weights take one constant of 0 or more for each rank of the axis, or the single "
                  "word dyn.");
    const Index values[] = {N..., 0};
    return stated_rule(R, {values, sizeof...(N)});
  }
};
template <Rule R>
struct StatedCut<R, dyn> {
  constexpr StatedCut(std::vector<Index> values) : values_(std::move(values)) {}
  constexpr StatedCut(std::initializer_list<Index> values) : values_(values) {}
  constexpr SegmentRule rule() const { return stated_rule(R, values_); }

 private:
  std::vector<Index> values_;
};

/// Holds values of these types, and is empty if they all are.
template <class... T>
class Pack {
 public:
  constexpr Pack(T... values) : values_(std::move(values)...) {}
  template <std::size_t I>
  constexpr const auto& get() const {
    return std::get<I>(values_);
  }

 private:
  std::tuple<T...> values_;
};
template <class... T>
  requires(std::is_empty_v<T> && ...)
class Pack<T...> {
 public:
  constexpr Pack() = default;
  constexpr Pack(T...) {}
  template <std::size_t I>
  constexpr std::tuple_element_t<I, std::tuple<T...>> get() const {
    return {};
  }
};

template <class C>
concept SimpleCut = requires(const C& cut) {
  { cut.rule() } -> std::same_as<SegmentRule>;
};
template <class C>
concept AnyCut = SimpleCut<C> || requires(const C& cut) {
  { cut.rules() } -> std::same_as<Cut>;
};

template <class S>
concept IsSegment = requires(const S& each) { each.segment(); };

template <AnyCut C>
constexpr Cut cut_of(const C& cut) {
  if constexpr (SimpleCut<C>) {
    return single(cut.rule());
  } else {
    return cut.rules();
  }
}

}  // namespace detail

/// PyTorch's rule, and the default: 5 indices on 4 ranks are 2, 2, 1, 0.
struct Chunks {
  constexpr detail::SegmentRule rule() const { return {}; }
};

/// Whole units of `Unit` indices, balanced: 12 heads on 5 ranks are 3, 3, 2, 2, 2. The last may be short.
template <std::int64_t Unit = dyn>
struct Units : detail::UnitCut<detail::Rule::units, Unit> {
  using detail::UnitCut<detail::Rule::units, Unit>::UnitCut;
};
Units(std::int64_t) -> Units<dyn>;

/// As `Units`, but neighbours share a unit if ranks outnumber them: 2 heads on 4 ranks are 0, 0, 1, 1.
template <std::int64_t Unit = dyn>
struct Repeated : detail::UnitCut<detail::Rule::repeated, Unit> {
  using detail::UnitCut<detail::Rule::repeated, Unit>::UnitCut;
};
Repeated(std::int64_t) -> Repeated<dyn>;

/// Blocks of `Block` indices, dealt to the ranks in turn. The last block may be short.
template <std::int64_t Block = dyn>
struct BlockCyclic : detail::UnitCut<detail::Rule::cyclic, Block> {
  using detail::UnitCut<detail::Rule::cyclic, Block>::UnitCut;
};
BlockCyclic(std::int64_t) -> BlockCyclic<dyn>;

/// `Pieces` chunks, each cut into chunks by itself: PyTorch's strided shard, or a fused gate-up projection.
template <std::int64_t Pieces = dyn>
struct Strided : detail::UnitCut<detail::Rule::strided, Pieces> {
  using detail::UnitCut<detail::Rule::strided, Pieces>::UnitCut;
};
Strided(std::int64_t) -> Strided<dyn>;

/// One size for each rank of the axis; they add up to the extent. `Sizes<dyn>` takes them at run time.
template <std::int64_t... Size>
struct Sizes : detail::StatedCut<detail::Rule::sizes, Size...> {
  using detail::StatedCut<detail::Rule::sizes, Size...>::StatedCut;
};
Sizes(std::vector<std::int64_t>) -> Sizes<dyn>;
template <std::integral... Size>
Sizes(Size...) -> Sizes<dyn>;

/// One weight for each rank of the axis; each share ends at the rounded-down running proportion.
template <std::int64_t... Weight>
struct Weights : detail::StatedCut<detail::Rule::weights, Weight...> {
  using detail::StatedCut<detail::Rule::weights, Weight...>::StatedCut;
};
Weights(std::vector<std::int64_t>) -> Weights<dyn>;
template <std::integral... Weight>
Weights(Weight...) -> Weights<dyn>;

/// `Extent` indices of a fused dimension, and the cut that they get.
template <std::int64_t Extent, class Cut = Chunks>
class Segment {
  static_assert(detail::SimpleCut<Cut>,
                "Segment: its second argument is a cut other than Segments, such as Units<64>.");

 public:
  constexpr Segment() = default;
  constexpr Segment(std::int64_t extent, Cut cut = {})
    requires(Extent == dyn)
      : parts_(extent, std::move(cut)) {}
  constexpr Segment(Cut cut)
    requires(Extent != dyn)
      : parts_({}, std::move(cut)) {}

  constexpr detail::SegmentRule segment() const {
    detail::SegmentRule rule = parts_.template get<1>().rule();
    rule.extent = parts_.template get<0>().value();
    if (rule.extent < 0)
      detail::fail<ShapeError>({"a segment's extent must be 0 or more, not ", rule.extent, "."});
    return rule;
  }

 private:
  [[no_unique_address]] detail::Pack<detail::Size<Extent, 0>, Cut> parts_;
};
Segment(std::int64_t) -> Segment<dyn>;
template <class Cut>
Segment(std::int64_t, Cut) -> Segment<dyn, Cut>;

/// Segments end to end, each cut by itself: a fused QKV. A rank stores its parts in the same order.
template <class... Each>
class Segments {
  static_assert(sizeof...(Each) > 0 && (detail::IsSegment<Each> && ...),
                "Segments: its arguments are one or more of Segment<extent, cut>.");

 public:
  constexpr Segments() = default;
  constexpr Segments(Each... each) : segments_(std::move(each)...) {}

  constexpr detail::Cut rules() const {
    detail::Cut cut;
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      (cut.push_back(segments_.template get<I>().segment()), ...);
    }(std::index_sequence_for<Each...>{});
    return cut;
  }

 private:
  [[no_unique_address]] detail::Pack<Each...> segments_;
};

}  // namespace shardwright
