// SPDX-License-Identifier: MIT
// A router without its types: its memory, its latest routing, and the way that its rows travel.
#pragma once

#include "shardwright/moe/heaviest.hpp"
#include "shardwright/moe/reached_rows.hpp"
#include "shardwright/moe/staged_rows.hpp"

namespace shardwright::detail::moe {

template <class Device>
class RouterState {
  using Backend = typename Device::Backend;
  struct Unused {};

 public:
  const Backend backend;
  const Geometry geometry;
  Tables tables;
  Summary on_host;
  Index workspace_bytes = 0;
  std::byte* workspace_in_use = nullptr;
  Index tokens = -1;  ///< of the latest routing, if there is one
  Index rows = 0;     ///< likewise; in the fixed form, the room for them
  /// A number for each row, twice, in memory that peers can reach.
  std::byte* row_numbers[2] = {};

  RouterState(const Device& mesh, const Config& config)
      : backend(mesh.backend()),
        geometry(config, mesh.rank(), mesh.size()),
        timeout_(mesh.options().timeout),
        expert_counts_(mesh, "moe route (" + geometry.description() + ")", geometry.experts,
                       geometry.max_slots) {
    agree(mesh);
    allocate_tables();
    if (geometry.keep == Keep::heaviest) heaviest_ = std::make_unique<HeaviestSlots<Device>>(mesh, geometry);
    if constexpr (CanReach<Backend>) {
      reached_ =
          std::make_unique<ReachedRows<Backend>>(backend, with_own_workspace(mesh).options(), geometry);
      tables.places = reached_->places();
      if (!reached_->works(row_numbers[0], 2 * number_bytes())) reached_.reset();
    }
    if constexpr (!AlwaysReaches<Backend>) {
      if (!reached_) {
        staged_ = std::make_unique<StagedRows<Backend>>(backend, mesh.options(), geometry);
        tables.places = staged_->places();
        upload_all(backend, tables.summary.traffic, staged_->traffic());
      }
    }
    scratch_.bytes =
        sort_scratch_bytes(backend, geometry.max_slots, greater(geometry.experts, geometry.ranks));
    workspace_bytes = lay_out_workspace(nullptr);
    if (mesh.options().own_workspace) workspace_ = backend.allocate(workspace_bytes, 256, false);
  }

  template <class E>
  [[noreturn]] void refuse(const char* call, std::initializer_list<Word> words) const {
    fail<E>({call, ", rank ", geometry.me, " of ", geometry.ranks, ": ", text(words)});
  }

  /// Takes the call's workspace and stream.
  Worker<Backend> begin(const char* call, const Resources<typename Backend::Stream>& with) {
    std::byte* const block =
        pick_workspace(with.workspace, workspace_.data(), workspace_bytes,
                       [&](const std::string& words) { refuse<UsageError>(call, {words}); });
    if (block != workspace_in_use) lay_out_workspace(workspace_in_use = block);
    if (with.timeout && with.timeout->count() <= 0)
      refuse<UsageError>(call, {"a call's timeout must be above 0."});
    return {backend, with.stream.value_or(backend.default_stream()), with.timeout.value_or(timeout_)};
  }

  template <class Id, class Weight>
  void route(const Worker<Backend>& worker, const Id* ids, const Weight* weights, Index token_count,
             Index room) {
    tokens = -1;
    room = lesser(room, geometry.max_rows);
    if constexpr (!std::is_void_v<Weight>) {
      if (heaviest_)
        return place(worker, heaviest_->prune(worker, ids, weights, token_count * geometry.top_k, scratch_),
                     token_count, room);
    }
    place(worker, ids, token_count, room);
  }

  void spread(const Worker<Backend>& worker, const Transfer& transfer) {
    if constexpr (CanReach<Backend>)
      if (reached_) reached_->spread(worker, transfer, on_host);
    if constexpr (!AlwaysReaches<Backend>)
      if (staged_) staged_->spread(worker, transfer);
    const MoveRows zero{geometry.most_padding(),
                        transfer.bytes(),
                        {},
                        {transfer.rows, tables.padding, 1, geometry.me},
                        0,
                        true};
    if (zero.items > 0) worker.perform(zero);
  }

  template <class T>
  void collect(const Worker<Backend>& worker, const Transfer& transfer, const Accumulator<T>* weights) {
    if constexpr (CanReach<Backend>)
      if (reached_) reached_->template collect<T>(worker, transfer, on_host, weights);
    if constexpr (!AlwaysReaches<Backend>)
      if (staged_) staged_->template collect<T>(worker, transfer, weights);
  }

 private:
  Index number_bytes() const { return round_up(geometry.max_rows * Index{sizeof(double)}, 16); }

  void agree(const Device& mesh) const {
    const std::vector<std::uint64_t> own{digest_of(geometry.description())};
    int rank = 0;
    for (const std::uint64_t theirs : gather_lines(mesh, "prepare_router", own)) {
      if (theirs != own[0])
        fail<MismatchError>({"ranks disagree on a router: rank ", geometry.me, " has ",
                             geometry.description(), ", but rank ", rank, " has another moe::Config."});
      ++rank;
    }
  }

  void allocate_tables() {
    summary_bytes_ = on_host.lay_out(BumpAllocator(), geometry);
    host_summary_.resize(static_cast<std::size_t>(summary_bytes_));
    on_host.lay_out(BumpAllocator(host_summary_.data()), geometry);
    Count* by_owner = nullptr;
    Count* owner_start = nullptr;
    const auto lay_out = [&](BumpAllocator allocator) {
      tables.summary.lay_out(BumpAllocator(allocator.take<std::byte>(summary_bytes_)), geometry);
      tables.by_owner = by_owner = allocator.take<Count>(geometry.experts);
      tables.owner_start = owner_start = allocator.take<Count>(geometry.ranks + 1);
      tables.totals = allocator.take<Index>(geometry.experts);
      tables.shares = allocator.take<Share>(geometry.experts);
      tables.padding = allocator.take<Place>(geometry.most_padding());
      row_numbers[0] = allocator.take<std::byte>(2 * number_bytes());
      return allocator.bytes();
    };
    memory_ = backend.allocate(lay_out(BumpAllocator()), 256, true);
    lay_out(BumpAllocator(memory_.data()));
    row_numbers[1] = row_numbers[0] + number_bytes();
    upload_all(backend, by_owner, geometry.by_owner);
    upload_all(backend, owner_start, geometry.owner_start);
    tables.expert_counts = expert_counts_.table;
    tables.turns = expert_counts_.turns;
    tables.me = geometry.me;
    tables.ranks = geometry.ranks;
    tables.top_k = geometry.top_k;
    tables.multiple = geometry.row_multiple;
    tables.capacity = geometry.capacity;
    tables.fixed = geometry.fixed;
    tables.drops = geometry.keep != Keep::all;
  }

  Index lay_out_workspace(std::byte* block) {
    BumpAllocator allocator(block);
    scratch_.data = allocator.take<std::byte>(scratch_.bytes);
    if (heaviest_) heaviest_->lay_out(allocator);
    if constexpr (!AlwaysReaches<Backend>)
      if (staged_) staged_->lay_out(allocator);
    return allocator.bytes();
  }

  template <class Id>
  void place(const Worker<Backend>& worker, const Id* ids, Index token_count, Index room) {
    const Index slots = token_count * geometry.top_k;
    expert_counts_.count(worker, ids, slots, scratch_, token_count, room);
    expert_counts_.share(worker);
    worker.each(geometry.experts, GrantRows{tables});
    worker.each(geometry.ranks, StackRows{tables});
    worker.each(geometry.most_padding(), FindPadding{tables});
    const PlaceSlots<Id> step{ids, tables.turns, tables.shares, tables.places};
    worker.each(slots, step);
    if constexpr (!AlwaysReaches<Backend>)
      if (staged_) staged_->link_slots(worker, tables, ids, slots, scratch_);
    if (!geometry.fixed || reached_) {
      worker.download(host_summary_.data(), reinterpret_cast<const std::byte*>(tables.summary.fault),
                      summary_bytes_);
      if (on_host.fault->message != nullptr) raise_fault(*on_host.fault, geometry.me);
    }
    rows = geometry.fixed ? room : on_host.rows[geometry.me];
    if constexpr (!AlwaysReaches<Backend>)
      if (staged_) staged_->link_rows(worker, tables, on_host, rows);
    tokens = token_count;
  }

  std::chrono::milliseconds timeout_;
  Index summary_bytes_ = 0;
  std::vector<std::byte> host_summary_;
  TaskScratch scratch_;
  typename Backend::Memory memory_;
  typename Backend::Memory workspace_;
  ExpertCounts<Device> expert_counts_;
  std::unique_ptr<HeaviestSlots<Device>> heaviest_;
  std::unique_ptr<std::conditional_t<CanReach<Backend>, ReachedRows<Backend>, Unused>> reached_;
  std::unique_ptr<std::conditional_t<AlwaysReaches<Backend>, Unused, StagedRows<Backend>>> staged_;
};

}  // namespace shardwright::detail::moe
