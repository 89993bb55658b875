// SPDX-License-Identifier: MIT
// The reverse question to a holding's: given indices of one dimension, which ranks hold them.
#pragma once

#include "shardwright/layout/holding.hpp"

namespace shardwright::detail {

struct Holder {
  using MovesAsBytes = void;

  int offset = 0;  ///< on the axes that cut the dimension
  Holding holding;
};

/// Indices of one dimension that all have the same holders. A cell is a product of index classes, one per
/// dimension. An index class has several holders only under a repeated cut or stated holders.
struct IndexClass {
  using MovesAsBytes = void;

  Runs runs;
  List<Holder> holders;

  constexpr const Holder* find(int offset) const {
    for (const Holder& holder : holders)
      if (holder.offset == offset) return &holder;
    return nullptr;
  }
};

/// Walks down the cuts of one dimension. Index classes come whole and in an order that does not depend on the
/// window, so any two ranks see the index classes that concern them both alike.
class IndexClassFinder {
 public:
  constexpr IndexClassFinder(const Layout& layout, int dim, const Run& window, Arena* arena)
      : layout_(layout), cuts_(layout.chain(dim)), window_(window), arena_(arena) {}

  /// At least the index classes that reach into the window. Unless `rank` is -1, only those that it holds.
  [[gnu::noinline]] constexpr List<IndexClass> find(Index extent, int rank) const {
    List<IndexClass> found(arena_);
    Runs all(arena_);
    all.push_back(interval(0, extent));
    if (window_.length > 0) descend(0, Holding::whole(extent, arena_), std::move(all), 0, found);
    if (rank < 0) return found;
    List<IndexClass> held(arena_);
    for (IndexClass& index_class : found)
      if (index_class.find(layout_.grid.offset(rank, cuts_.all)) != nullptr)
        held.push_back(std::move(index_class));
    return held;
  }

 private:
  /// Appends the classes of `within`, a part of `held`, which ranks at `offset` hold after `level` cuts.
  [[gnu::noinline]] constexpr void descend(int level, Holding held, Runs within, int offset,
                                           List<IndexClass>& out) const {
    if (level == cuts_.levels) {
      out.push_back({std::move(within), List<Holder>(arena_)}).holders.push_back({offset, std::move(held)});
      return;
    }
    const int n = layout_.grid.extent[cuts_.axis[level]];
    const Index low = held.count_below(window_.start);
    const Index high = held.count_below(window_.end());
    Index base = 0;
    for (const SegmentRule& segment : layout_.on[cuts_.axis[level]].cut) {
      const Index length = segment.extent_within(held.extent);
      for (int c = first_reaching(segment, length, n, low - base); c < n;) {
        const Share share = share_of(segment, length, n, c);
        if (!segment.is_periodic() && base + share.main.start >= high) break;
        if (share.size() > 0) visit(level, held, within, offset, segment, share, base, out);
        c += share.holders;
      }
      base += length;
    }
  }

  /// The first coordinate whose share may end after `low`.
  static constexpr int first_reaching(const SegmentRule& segment, Index length, int n, Index low) {
    if (low <= 0 || segment.is_periodic()) return 0;
    if (segment.rule == Rule::held_by) return low < length ? 0 : n;
    const auto reaches = [&](Index c) {
      return share_of(segment, length, n, static_cast<int>(c)).main.end() > low;
    };
    return static_cast<int>(bisect(0, n, reaches));
  }

  constexpr void visit(int level, const Holding& held, const Runs& within, int offset,
                       const SegmentRule& segment, const Share& share, Index base,
                       List<IndexClass>& out) const {
    Runs part(arena_);
    Holding shared(arena_);
    shared.append(held, share.main, base);
    shared.append(held, share.rest, base);
    for (const Run& run : within)
      for (const HeldRun& other : shared.runs) intersect(run, other.global, part);
    if (part.empty()) return;

    const int axis = cuts_.axis[level];
    if (layout_.on[axis].cut.size() > 1 || share.holders > 1)
      return visit_holders(level, held, part, offset, segment, share, out);
    offset += share.first_holder * layout_.grid.stride[axis];
    descend(level + 1, std::move(shared), std::move(part), offset, out);
  }

  /// Later axes may cut each holder's copy differently, so an index class is what they all keep together.
  [[gnu::cold, gnu::noinline]] constexpr void visit_holders(int level, const Holding& held, const Runs& part,
                                                            int offset, const SegmentRule& segment,
                                                            const Share& share, List<IndexClass>& out) const {
    const int axis = cuts_.axis[level];
    List<IndexClass> common(arena_);
    for (int c = share.first_holder; c < share.first_holder + share.holders; ++c) {
      if (segment.rule == Rule::held_by && share_of(segment, 1, layout_.grid.extent[axis], c).size() == 0)
        continue;
      List<IndexClass> own(arena_);
      descend(level + 1, held.cut_by(layout_.on[axis].cut, layout_.grid.extent[axis], c), part,
              offset + c * layout_.grid.stride[axis], own);
      if (c == share.first_holder) {
        common = std::move(own);
      } else {
        refine(common, own);
      }
    }
    for (IndexClass& index_class : common) out.push_back(std::move(index_class));
  }

  [[gnu::cold]] constexpr void refine(List<IndexClass>& classes, const List<IndexClass>& others) const {
    List<IndexClass> finer(arena_);
    for (IndexClass& index_class : classes) {
      for (const IndexClass& other : others) {
        Runs shared(arena_);
        for (const Run& a : index_class.runs)
          for (const Run& b : other.runs) intersect(a, b, shared);
        if (shared.empty()) continue;
        IndexClass& both = finer.push_back({std::move(shared), std::move(index_class.holders)});
        if (&other != &others.back()) index_class.holders = both.holders;
        for (const Holder& holder : other.holders) both.holders.push_back(holder);
      }
    }
    classes = std::move(finer);
  }

  const Layout& layout_;
  Chain cuts_;
  Run window_;
  Arena* arena_;
};

}  // namespace shardwright::detail
