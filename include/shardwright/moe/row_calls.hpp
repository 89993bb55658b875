// SPDX-License-Identifier: MIT
// Dispatch and combine as schedules. Each is one round: a row transfer fills the scratch, ranks exchange it,
// and another empties it. So a token goes to a rank once, however many of its experts are there, and a row
// comes back for each slot, to be summed in slot order. The direct executor fuses the three through the table
// of places. links.hpp has the layout of the messages.
#pragma once

#include <algorithm>

#include "shardwright/moe/links.hpp"
#include "shardwright/ops/row_exchange.hpp"

namespace shardwright::detail::moe {

template <class BackendType>
class RowCalls {
 public:
  /// With peer memory the tables are on the host, so the host may read any routing at once.
  const bool on_host;

  RowCalls(const BackendType& backend, Options options, const Geometry& geometry)
      : on_host(backend.has_peer_memory()),
        geometry_(geometry),
        has_messages_(!BackendType::one_address_space && !backend.uses_peer_kernels() && geometry.ranks > 1),
        pads_(backend.uses_peer_kernels()),
        is_fixed_(geometry.fixed && !on_host),
        row_bytes_(greater(geometry.max_row_bytes, sizeof(double))),
        chunk_tokens_(greater(
            on_host && has_messages_ ? chunk_bytes / (geometry.top_k * row_bytes_) : geometry.max_tokens, 1)),
        most_chunks_(greater(ceil_div(geometry.max_tokens, chunk_tokens_), 1)) {
    links_.ranks = geometry.ranks;
    links_.chunk_slots = chunk_tokens_ * geometry.top_k;
    if (has_messages_) measure_messages();
    options.own_workspace = on_host;  // a chunk is small
    for (Lane& lane : lanes_) {
      lane.ranges.resize(static_cast<std::size_t>(most_chunks_ * range_count()));
      lane.call = std::make_unique<Call<BackendType>>(backend, options, Signature(),
                                                      plan(&lane == &lanes_[combining]));
      lane.call->arguments.ranges = lane.ranges.data();
      lane.call->arguments.rows = &lane.arguments;
      if (!on_host) staging_bytes_ = greater(staging_bytes_, lane.call->workspace_bytes);
    }
    if (!has_messages_) return;
    const Index most =
        greater(geometry.max_slots * Index{sizeof(SlotEntry) / sizeof(Count)}, 2 * most_chunks_);
    exchange_ = std::make_unique<RowCall<BackendType>>(backend, options, "moe route", make_dims(most),
                                                       element_type<Count>);
    if (!on_host) staging_bytes_ = greater(staging_bytes_, exchange_->workspace_bytes);
  }

  /// The counting sort that `link_slots` needs, as items and bins.
  Index most_keys() const { return has_messages_ ? 2 * geometry_.max_slots : 0; }
  Index most_messages() const { return has_messages_ ? 2 * most_chunks_ * geometry_.ranks : 0; }
  CountSlots<Count> largest_count() const {
    return {nullptr, most_keys(), static_cast<Count>(most_messages())};
  }

  void lay_out_tables(BumpAllocator& memory, const Tables& at) {
    links_.lengths = at.summary.lengths;
    links_.near_tokens = has_messages_ ? memory.take<Place>(geometry_.max_slots) : at.places;
    links_.near_slots = has_messages_ ? memory.take<Place>(geometry_.max_slots) : at.places;
    links_.starts = memory.take<Count>(2 * most_messages());
    links_.entry_starts = memory.take<Count>(most_messages());
    links_.chunk_starts = memory.take<Count>(most_chunks_);
    for (Place** table : {&links_.far_rows, &links_.far_tokens, &links_.far_slots})
      *table = memory.take<Place>(entries_[inward]);
    places_ = at.places;
    padding_ = {at.padding, geometry_.most_padding()};
  }
  void lay_out_workspace(BumpAllocator& workspace) {
    links_.keys = workspace.take<Count>(most_keys());
    links_.turns = workspace.take<Count>(most_keys());
    spare_counts_ = workspace.take<Count>(has_messages_ ? most_messages() + 1 : 0);
    for (const int direction : {outward, inward})
      links_.entries[direction] = workspace.take<SlotEntry>(entries_[direction]);
    staging_ = workspace.take<std::byte>(staging_bytes_);
  }
  /// In the fixed form the messages never change, and the host's copy of their `lengths` is written once.
  bool set_fixed_lengths(Count* lengths) const {
    for (int peer = 0; is_fixed_ && has_messages_ && peer < geometry_.ranks; ++peer) {
      for (const int direction : {outward, inward}) {
        const Index slots = most_slots(direction, peer);
        lengths[links_.message(direction, peer, 0, of_slots)] = static_cast<Count>(slots);
        lengths[links_.message(direction, peer, 0, of_tokens)] =
            static_cast<Count>(lesser(slots, geometry_.max_tokens));
      }
    }
    return is_fixed_ && has_messages_;
  }

  /// The part of a routing that comes before the host sees the `summary`, unless it is `on_host`. Returns how
  /// many lengths there are. The `earlier` tasks come first. Collective.
  Index link_slots(const Worker<BackendType>& worker, const Tables& at, const Summary& summary, Index slots,
                   std::byte* scratch, const auto&... earlier) {
    if (!has_messages_) return (worker.fuse(at.progress, earlier), ...), 0;
    if (on_host)
      links_.chunks =
          greater(ceil_div(*std::max_element(summary.tokens, summary.tokens + at.ranks), chunk_tokens_), 1);
    const Index messages = 2 * links_.blocks();
    const Index fixed_entries = is_fixed_ ? entries_[outward] : 0;
    worker.fuse(at.progress, earlier...,
                EachItem{greater(slots, fixed_entries), FindMessages{at, links_, slots, fixed_entries}},
                CountSlots<Count>{links_.keys, 2 * slots, static_cast<Count>(messages),
                                  is_fixed_ ? spare_counts_ : links_.lengths, links_.turns,
                                  spare_counts_ + messages, scratch});
    if (!is_fixed_)
      exchange(worker, links_.lengths, links_.lengths + messages,
               [&](int, int) { return 2 * links_.chunks; });
    worker.fuse(at.progress, EachItem{2, FindStarts{links_}}, EachItem{slots, LinkSlots{at, links_}});
    return 2 * messages;
  }

  /// The rest. Collective.
  void link_rows(const Worker<BackendType>& worker, const Summary& summary, Index rows) {
    if (!has_messages_) return;
    constexpr Index words = sizeof(SlotEntry) / sizeof(Count);
    const Index arrived =
        exchange(worker, links_.entries[outward], links_.entries[inward], [&](int direction, int peer) {
          Index slots = 0;
          for (Index chunk = 0; chunk < links_.chunks; ++chunk)
            slots += summary.lengths[links_.message(direction, peer, chunk, of_slots)];
          return slots * words;
        });
    worker.each(arrived / words, LinkRows{links_, geometry_.me, rows});
  }

  /// Combines rows of `T`, or dispatches if that is void.
  template <class T>
  void run(const Worker<BackendType>& worker, const Transfer& transfer, const Summary& summary) {
    bind(worker, lanes_[std::is_void_v<T> ? dispatching : combining], transfer, summary)
        .template run<RowArithmetic<T>>();
    if constexpr (std::is_void_v<T>) zero_padding(worker, transfer);
  }
  /// The request keeps the `owner` of this alive. A dispatch that `is_second` may be in flight beside
  /// another.
  template <class T>
  Request<BackendType, RowArithmetic<T>> start(const std::shared_ptr<void>& owner,
                                               const Worker<BackendType>& worker, const Transfer& transfer,
                                               const Summary& summary, bool is_second) {
    Lane& lane = lanes_[!std::is_void_v<T> ? combining : is_second ? dispatching_too : dispatching];
    Call<BackendType>& call = bind(worker, lane, transfer, summary);
    if constexpr (std::is_void_v<T>) zero_padding(worker, transfer);
    return Request<BackendType, RowArithmetic<T>>({owner, &call});
  }
  bool is_in_flight() const {
    return std::ranges::any_of(lanes_, [](const Lane& lane) { return lane.call->in_flight; });
  }

 private:
  /// A call, and what it reads while it is in flight.
  struct Lane {
    RowArguments arguments;
    std::vector<RowRange> ranges;
    std::unique_ptr<Call<BackendType>> call;
  };
  enum LaneNumber { dispatching, dispatching_too, combining, lanes };

  /// The signature tells routings of different sizes apart, so that ranks that mix up two routers write no
  /// stray row.
  Call<BackendType>& bind(const Worker<BackendType>& worker, Lane& lane, const Transfer& transfer,
                          const Summary& summary) {
    const bool combines = &lane == &lanes_[combining];
    const bool by_token = !combines && transfer.group == geometry_.top_k;
    Call<BackendType>& call = *lane.call;
    call.take(resources(worker));
    call.signature = geometry_.signature(worker.name());
    call.signature.type = transfer.type;
    call.signature.shape = make_dims(transfer.columns);
    Index all_rows = 0;
    for (int rank = 0; !is_fixed_ && rank < geometry_.ranks; ++rank) {
      const Index sizes = Index{summary.rows[rank]} << 32 | summary.tokens[rank];
      call.signature.digest = digest_of_number(sizes, call.signature.digest);
      all_rows += summary.rows[rank];
    }
    set_ranges(lane, summary, transfer.slots, combines, by_token ? of_tokens : of_slots);
    const Index bytes = transfer.bytes();
    lane.arguments = {bytes,
                      transfer.group,
                      {places_, by_token ? links_.near_tokens : links_.near_slots,
                       by_token ? links_.far_tokens : links_.far_slots, links_.far_rows},
                      transfer.weights,
                      (combines ? transfer.source_count() : all_rows / geometry_.ranks) * bytes,
                      static_cast<int>(links_.chunks),
                      range_count(),
                      pads_ && !combines ? padding_ : PaddingRows(),
                      transfer.added};
    const Buffer tokens{transfer.sources.data, make_dims(transfer.source_count(), bytes),
                        make_dims(transfer.sources.pitch, 1)};
    const Buffer rows{transfer.rows.data, make_dims(transfer.row_count, bytes),
                      make_dims(transfer.rows.pitch, 1)};
    combines ? call.bind(rows, tokens) : call.bind(tokens, rows);
    return call;
  }

  void zero_padding(const Worker<BackendType>& worker, const Transfer& transfer) const {
    if (!pads_ && padding_.count > 0)
      worker.perform(MoveRows{0, transfer.bytes(), {}, {transfer.rows}, 0, padding_});
  }
  /// Of all slots of a chunk, between processes of one host. A peer's share then mostly fits one piece, which
  /// stays in cache, and which the staged executor fills and empties without the scratch.
  static constexpr Index chunk_bytes = 384 << 10;

  enum Table { places, near_places, far_places, far_rows };

  // After the ranges of the peers come three of items.
  int near_items() const { return 2 * geometry_.ranks; }
  int far_items() const { return near_items() + 1; }
  int all_items() const { return near_items() + 2; }
  int range_count() const { return near_items() + 3; }

  Index most_slots(int direction, int peer) const {
    return peer == geometry_.me ? 0 : geometry_.most_slots_to(direction == outward ? peer : geometry_.me);
  }

  void measure_messages() {
    for (const int direction : {outward, inward}) {
      for (int peer = 0; peer < geometry_.ranks; ++peer) entries_[direction] += most_slots(direction, peer);
      if (!is_fixed_)
        entries_[direction] =
            lesser(entries_[direction], direction == outward ? geometry_.max_slots : geometry_.max_rows);
      counts_[direction].resize(static_cast<std::size_t>(geometry_.ranks));
    }
    const Index most =
        greater(greater(entries_[outward], entries_[inward]), greater(most_keys(), most_messages()));
    if (most > INT32_MAX)
      fail<LimitError>({"moe::Config: a rank's messages would have ", most,
                        " entries, and the limit is 2^31 - 1. Lower max_tokens or the fixed capacity."});
  }

  Schedule plan(bool combines) const {
    const Dims any = make_dims(0, row_bytes_);
    Schedule schedule(geometry_.me, any, any, nullptr);
    schedule.only_relays_scratch = true;
    const Index near_count = is_fixed_ ? entries_[outward] : lesser(entries_[outward], links_.chunk_slots);
    const Index far_count = lesser(entries_[inward], (geometry_.ranks - 1) * links_.chunk_slots);
    const int near_scratch = schedule.add_scratch(0, any.with(0, near_count));
    const int far_scratch =
        schedule.add_scratch(round_up(schedule.scratch_bytes, 256), any.with(0, far_count));
    for (int peer = 0; has_messages_ && peer < geometry_.ranks; ++peer) {
      if (peer == geometry_.me) continue;
      const Dims out = any.with(0, lesser(most_slots(outward, peer), links_.chunk_slots));
      const Dims in = any.with(0, lesser(most_slots(inward, peer), links_.chunk_slots));
      combines ? add_row_exchange(schedule, peer, far_scratch, in, near_scratch, out)
               : add_row_exchange(schedule, peer, near_scratch, out, far_scratch, in);
    }

    const int rows = combines ? input_buffer : output_buffer;
    const auto add = [&](int items, IndexedRows by_token, IndexedRows by_row, bool sums) {
      schedule.row_transfers.push_back({sums ? Combine::reduce : Combine::copy, items,
                                        combines ? by_row : by_token, combines ? by_token : by_row});
      return schedule.row_transfers.size() - 1;
    };
    const IndexedRows tokens{combines ? output_buffer : input_buffer};
    const int near_end = add(near_items(), tokens, {rows, near_places, near_scratch}, combines);
    const int far_end = add(far_items(), {rows, far_places, far_scratch}, {rows, far_rows}, false);
    Round& round = schedule.end_round(geometry_.ranks - 1);
    round.before = combines ? far_end : near_end;
    round.after = combines ? near_end : far_end;
    round.fused = add(all_items(), tokens, {rows, places, IndexedRows::at_peers}, combines);
    return schedule;
  }

  Resources<typename BackendType::Stream> resources(const Worker<BackendType>& worker) const {
    return {{on_host ? nullptr : staging_, static_cast<std::size_t>(staging_bytes_)},
            worker.stream,
            worker.timeout};
  }

  /// An all-to-all of `words(direction, peer)` Counts. Returns how many have come.
  template <class Words>
  Index exchange(const Worker<BackendType>& worker, void* from, void* to, const Words& words) {
    Index total[2] = {};
    for (const int direction : {outward, inward})
      for (int peer = 0; peer < geometry_.ranks; ++peer)
        total[direction] += counts_[direction][static_cast<std::size_t>(peer)] = words(direction, peer);
    exchange_->check({static_cast<std::byte*>(from), make_dims(total[outward]), make_dims(1)},
                     counts_[outward], {static_cast<std::byte*>(to), make_dims(total[inward]), make_dims(1)},
                     counts_[inward], resources(worker));
    exchange_->template run<Arithmetic<Count>>();
    return total[inward];
  }

  void set_ranges(Lane& lane, const Summary& summary, Index slots, bool combines, MessageKind kind) const {
    Index arrived = 0;
    for (Index chunk = 0; chunk < links_.chunks; ++chunk) {
      RowRange* const ranges = lane.ranges.data() + chunk * range_count();
      Index next[2] = {};
      ranges[far_items()] = {arrived, 0};
      for (int peer = 0; has_messages_ && peer < geometry_.ranks; ++peer) {
        for (const int direction : {outward, inward}) {
          const Index length = summary.lengths[links_.message(direction, peer, chunk, kind)];
          ranges[(direction == outward) != combines ? range_sent_to(peer) : range_received_from(peer)] = {
              std::exchange(next[direction], next[direction] + length), length};
        }
        ranges[far_items()].count += summary.lengths[links_.message(inward, peer, chunk, of_slots)];
      }
      arrived += ranges[far_items()].count;
      const Index first = lesser(chunk * links_.chunk_slots, slots);
      ranges[near_items()] = {first, lesser(slots - first, links_.chunk_slots)};
      ranges[all_items()] = {0, slots};
    }
  }

  const Geometry& geometry_;
  bool has_messages_;
  bool pads_;      // the dispatch's own kernel zeroes the padding
  bool is_fixed_;  // messages have their largest size
  Index row_bytes_;
  Index chunk_tokens_;
  Index most_chunks_;
  Index entries_[2] = {};  // at most, by direction
  Links links_;
  const Place* places_ = nullptr;
  PaddingRows padding_;
  std::vector<Index> counts_[2];
  Count* spare_counts_ = nullptr;
  std::byte* staging_ = nullptr;
  Index staging_bytes_ = 0;
  Lane lanes_[lanes];
  std::unique_ptr<RowCall<BackendType>> exchange_;
};

}  // namespace shardwright::detail::moe
