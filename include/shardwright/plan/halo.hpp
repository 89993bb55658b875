// SPDX-License-Identifier: MIT
// Plans the exchange of ghost layers, and its backward form. Along each dimension a rank's padded array is a
// few spans, each of which one holder owns. A piece is a product of spans, and goes straight from its owner,
// so corners, thin shards and periodic ends need no further round.
#pragma once

#include <algorithm>
#include <vector>

#include "shardwright/core/schedule.hpp"
#include "shardwright/layout/holding.hpp"
#include "shardwright/layout/text.hpp"

namespace shardwright::detail {

struct HaloWidths {
  Dims before;
  Dims after;
  Dims periodic;  ///< 0 or 1
};

class HaloPlanner {
 public:
  /// A halo may cross so many shards in one dimension, counting each time round a periodic one.
  static constexpr Index most_spans = 1 << 16;

  HaloPlanner(const Layout& layout, const Dims& shape, const HaloWidths& widths)
      : layout_(layout), shape_(shape), widths_(widths) {
    Dims largest = shape;
    for (int dim = 0; dim < shape.count; ++dim) {
      if (lesser(widths.before[dim], widths.after[dim]) < 0)
        fail<ShapeError>(
            {"a halo's widths must be 0 or more, not ", widths.before, " and ", widths.after, "."});
      if (greater(widths.before[dim], widths.after[dim]) > max_elements / 4)
        fail<LimitError>(
            {"a halo's widths are ", widths.before, " and ", widths.after, "; the limit is 2^60."});
      largest[dim] += widths.before[dim] + widths.after[dim];
      if (largest[dim] > shape[dim]) find_shards(dim);
    }
    check_shape(largest);
  }

  Dims padded_dims(int rank) const {
    Dims padded = layout_.local_dims(shape_, rank);
    for (int dim = 0; dim < padded.count; ++dim) padded[dim] += widths_.before[dim] + widths_.after[dim];
    return padded;
  }

  /// The input and the output are the same array. Pieces whose rows have fewer than `packed_below` elements
  /// go through the receiver's scratch, since a rank that wrote them in place would fight their owner for
  /// lines.
  Schedule forward(int rank, Index packed_below) const {
    Schedule schedule(rank, padded_dims(rank), padded_dims(rank), nullptr);
    const int last = shape_.count - 1;
    const bool packs = last > 0 && shards_[last].size() > 1 &&
                       greater(widths_.before[last], widths_.after[last]) < packed_below;
    const auto is_packed = [&](const Piece& piece) {
      return packs && piece.owner != piece.receiver && piece.from.at[last].length < packed_below;
    };
    // Where each of a receiver's pieces lands.
    const auto for_pieces = [&](int receiver, const auto& visit) {
      Index used = 0;
      for (const Piece& piece : pieces_of(receiver)) {
        if (receiver == rank || piece.owner == rank)
          visit(piece, is_packed(piece) ? schedule.add_packed(used, piece.into)
                                        : schedule.add_region(output_buffer, piece.into));
        if (is_packed(piece)) used += piece.into.size();
      }
    };
    for (const int peer : receivers_of(rank))
      if (peer != rank)
        for_pieces(peer, [&](const Piece& piece, const Region& into) {
          schedule.all_sends.push_back(
              {peer, piece.from.size(), schedule.add_region(input_buffer, piece.from), into});
        });
    std::vector<std::pair<Region, Box>> packed;
    for_pieces(rank, [&](const Piece& piece, const Region& into) {
      schedule.add_receive(piece.into.size(), into, Combine::copy);
      schedule.add_source(piece.owner, schedule.add_region(input_buffer, piece.from));
      if (is_packed(piece)) packed.emplace_back(into, piece.into);
    });
    end_exchange(schedule);
    for (const auto& [from, box] : packed) {
      schedule.add_receive(box.size(), schedule.add_region(output_buffer, box), Combine::copy);
      schedule.add_source(rank, from);
    }
    if (packs) schedule.end_round(0);
    return schedule;
  }

  /// Ghosts go to their owners' scratch. Each element then gets its own value plus theirs, in the order of
  /// the ranks and of the places that they come from, and the ghosts become 0.
  Schedule backward(int rank) const {
    Schedule schedule(rank, padded_dims(rank), padded_dims(rank), nullptr);
    const std::vector<Piece> ghosts = pieces_of(rank);
    for (const Piece& piece : ghosts) {
      const Region from = schedule.add_region(input_buffer, piece.into);
      if (piece.owner != rank)
        schedule.all_sends.push_back({piece.owner, piece.into.size(), from, from, true});
    }
    std::vector<Term> terms;
    for (const int peer : receivers_of(rank)) {
      for (const Piece& piece : pieces_of(peer)) {
        if (piece.owner != rank) continue;
        const Region place = schedule.add_packed(schedule.scratch_bytes, piece.from);
        schedule.add_receive(piece.from.size(), place, Combine::copy, true);
        schedule.add_source(peer, schedule.add_region(input_buffer, piece.into));
        terms.push_back({piece.from, place.buffer});
      }
    }
    end_exchange(schedule);
    if (!terms.empty()) add_sums(schedule, terms, Box{shape_.count}, 0);
    for (const Piece& piece : ghosts)
      schedule.add_receive(piece.into.size(), schedule.add_region(output_buffer, piece.into), Combine::zero);
    schedule.end_round(0);
    return schedule;
  }

 private:
  /// The indices of one dimension that the ranks at `offset` hold.
  struct Shard {
    int offset;
    Run indices;
  };
  /// Its starts are in the padded arrays of the owner, at that offset, and of the receiver.
  struct Span {
    int offset;
    Index from;
    Index into;
    Index length;
  };
  struct Piece {
    int owner;
    int receiver;
    Box from;
    Box into;
  };
  /// A scratch buffer, and the box of the array that it is added to.
  struct Term {
    Box box;
    int buffer;
  };

  int offset_of(int rank, int dim) const { return layout_.grid.offset(rank, layout_.chain(dim).all); }

  /// Those that are not empty, in order.
  void find_shards(int dim) {
    const Axes cutting = layout_.chain(dim).all;
    Index held = 0;
    for (int line = 0; line < layout_.grid.count(cutting); ++line) {
      const int offset = layout_.grid.nth_offset(line, cutting);
      const Holding holding = holding_of(layout_, dim, shape_[dim], offset);
      if (holding.extent > 0) shards_[dim].push_back({offset, holding.span()});
      held = lesser(held + holding.span().length, max_elements);
    }
    if (held != shape_[dim])
      fail<UsageError>({"a halo along dimension ", dim,
                        " needs ranks to hold one range of it each, with no index ",
                        "twice, but the sharding is ", to_text(layout_), "."});
    std::ranges::sort(shards_[dim], {}, [](const Shard& shard) { return shard.indices.start; });
  }

  /// Calls `visit(shard, index, at, length)` for the parts of the indices [low, high), which may lie past the
  /// ends. `index` is where `at` lies after going round.
  void for_parts(int dim, Index low, Index high, const auto& visit) const {
    const Index extent = shape_[dim];
    const bool wraps = widths_.periodic[dim] != 0;
    Index parts = 0;
    for (Index at = wraps ? low : greater(low, 0); at < (wraps ? high : lesser(high, extent));) {
      const Index index = (at % extent + extent) % extent;
      const Shard& shard = *std::ranges::partition_point(
          shards_[dim], [&](const Shard& each) { return each.indices.end() <= index; });
      const Index length = lesser(shard.indices.end() - index, high - at);
      if (++parts > most_spans)
        fail<LimitError>({"the halo of dimension ", dim, " crosses more than ", most_spans, " shards."});
      visit(shard, index, at, length);
      at += length;
    }
  }

  Run indices_of(int rank, int dim) const { return holding_of(layout_, dim, shape_[dim], rank).span(); }

  /// Visits each choice of one from every list, in row-major order.
  template <class T>
  void for_choices(const std::vector<T> (&lists)[max_dims], const auto& visit) const {
    Dims counts{shape_.count};
    Index all = 1;
    for (int dim = 0; dim < counts.count; ++dim)
      all = saturated_product(all, counts[dim] = std::ssize(lists[dim]));
    if (all > 16 * most_spans) fail<LimitError>({"the halo has ", all, " pieces; the limit is 2^20."});
    Dims at{counts.count};
    do {
      visit([&](int dim) -> const T& { return lists[dim][static_cast<std::size_t>(at[dim])]; });
    } while (next_position(at, counts));
  }

  /// Of its ghosts. A rank that holds nothing has none.
  std::vector<Piece> pieces_of(int receiver) const {
    const Dims local = layout_.local_dims(shape_, receiver);
    if (local.product() == 0) return {};
    std::vector<Span> spans[max_dims];
    for (int dim = 0; dim < local.count; ++dim) {
      if (shards_[dim].empty()) {
        spans[dim].push_back({offset_of(receiver, dim), 0, 0, local[dim]});
        continue;
      }
      const Run own = indices_of(receiver, dim);
      const Index before = widths_.before[dim];
      for_parts(dim, own.start - before, own.end() + widths_.after[dim],
                [&](const Shard& shard, Index index, Index at, Index length) {
                  spans[dim].push_back(
                      {shard.offset, before + index - shard.indices.start, before + at - own.start, length});
                });
    }
    std::vector<Piece> pieces;
    for_choices(spans, [&](const auto& chosen) {
      Piece piece{receiver, receiver, {local.count}, {local.count}};
      bool is_interior = true;
      for (int dim = 0; dim < local.count; ++dim) {
        const Span& span = chosen(dim);
        piece.owner += span.offset - offset_of(receiver, dim);
        piece.from.at[dim] = interval(span.from, span.length);
        piece.into.at[dim] = interval(span.into, span.length);
        is_interior = is_interior && span.into == widths_.before[dim];
      }
      if (!is_interior) pieces.push_back(piece);
    });
    return pieces;
  }

  /// The ranks whose padded arrays have any of the owner's elements, in order.
  std::vector<int> receivers_of(int owner) const {
    if (layout_.local_dims(shape_, owner).product() == 0) return {};
    std::vector<int> steps[max_dims];
    for (int dim = 0; dim < shape_.count; ++dim) {
      std::vector<int>& own = steps[dim] = {0};
      if (shards_[dim].empty()) continue;
      const Run held = indices_of(owner, dim);
      for_parts(dim, held.start - widths_.after[dim], held.end() + widths_.before[dim],
                [&](const Shard& shard, auto...) { own.push_back(shard.offset - offset_of(owner, dim)); });
      std::ranges::sort(own);
      own.erase(std::unique(own.begin(), own.end()), own.end());
    }
    std::vector<int> ranks;
    for_choices(steps, [&](const auto& chosen) {
      int& rank = ranks.emplace_back(owner);
      for (int dim = 0; dim < shape_.count; ++dim) rank += chosen(dim);
    });
    std::ranges::sort(ranks);
    return ranks;
  }

  void end_exchange(Schedule& schedule) const {
    Index peers = 1;
    for (int dim = 0; dim < shape_.count; ++dim) {
      Index thinnest = max_elements;
      for (const Shard& shard : shards_[dim]) thinnest = lesser(thinnest, shard.indices.length);
      peers *= lesser(1 + ceil_div(widths_.before[dim], thinnest) + ceil_div(widths_.after[dim], thinnest),
                      greater(std::ssize(shards_[dim]), 1));
    }
    schedule.local = peers == 1;
    schedule.end_round(static_cast<int>(peers - 1));
  }

  /// Cuts dimension `dim` and those after it into boxes that each lie wholly in, or out of, every term.
  void add_sums(Schedule& schedule, const std::vector<Term>& terms, const Box& box, int dim) const {
    if (dim == box.dims) {
      const Region own = schedule.add_region(output_buffer, box);
      schedule.add_receive(box.size(), own, Combine::reduce);
      schedule.add_source(schedule.rank, own);
      for (const Term& term : terms) {
        Box part = box;
        for (int each = 0; each < box.dims; ++each) part.at[each].start -= term.box.at[each].start;
        schedule.add_source(schedule.rank, schedule.add_region(term.buffer, part));
      }
      return;
    }
    std::vector<Index> edges;
    for (const Term& term : terms)
      edges.insert(edges.end(), {term.box.at[dim].start, term.box.at[dim].end()});
    std::ranges::sort(edges);
    for (std::size_t i = 1; i < edges.size(); ++i) {
      if (edges[i] == edges[i - 1]) continue;
      std::vector<Term> within;
      for (const Term& term : terms)
        if (contains(term.box.at[dim], edges[i - 1])) within.push_back(term);
      if (!within.empty())
        add_sums(schedule, within, box.with(dim, interval(edges[i - 1], edges[i] - edges[i - 1])), dim + 1);
    }
  }

  const Layout& layout_;
  Dims shape_;
  HaloWidths widths_;
  std::vector<Shard> shards_[max_dims];  // none for a dimension without a halo
};

}  // namespace shardwright::detail
