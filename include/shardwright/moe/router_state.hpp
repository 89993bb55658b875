// SPDX-License-Identifier: MIT
// A router without its types: its memory and its latest routing.
#pragma once

#include "shardwright/core/block_scales.hpp"
#include "shardwright/moe/heaviest.hpp"
#include "shardwright/moe/row_calls.hpp"
#include "shardwright/ops/last_step.hpp"

namespace shardwright::detail::moe {

template <class Device>
class RouterState {
  using Backend = typename Device::Backend;

 public:
  using RouteRequest = RequestWithLastStep<Backend, Arithmetic<Count>, RouterState>;
  using RowsRequest = RequestWithLastStep<Backend, RowArithmetic<void>, RouterState>;

  const Backend backend;
  const Geometry geometry;
  Tables tables{geometry.me,
                geometry.ranks,
                geometry.top_k,
                geometry.row_multiple,
                geometry.capacity,
                geometry.fixed,
                geometry.keep != Keep::all};
  Summary on_host;
  Index workspace_bytes = 0;
  Index tokens = -1;  ///< of the latest routing, if there is one
  Index rows = 0;     ///< likewise; in the fixed form, the room for them
  /// A number for each row, twice, in memory that peers can address.
  std::byte* row_numbers[2] = {};
  /// The type of the dot products in the second of those, if the latest routing has any.
  std::optional<ElementType> dots;
  /// With a `scale_block`: room for the tokens as 8-bit floats, and for their scales.
  std::byte* quantized_tokens = nullptr;
  float* token_scales = nullptr;
  bool is_unfinished = false;  ///< see RequestWithLastStep

  RouterState(const Device& mesh, const Config& config)
      : backend(mesh.backend()),
        geometry(config, mesh.rank(), mesh.size()),
        timeout_(mesh.options().timeout),
        expert_counts_(mesh, geometry.signature("moe route"), geometry.experts, geometry.max_slots),
        mark_(backend, mesh.options()) {
    agree(mesh);
    row_calls_ = std::make_unique<RowCalls<Backend>>(backend, mesh.options(), geometry);
    allocate_tables();
    if (geometry.keep == Keep::heaviest) heaviest_ = std::make_unique<HeaviestSlots<Device>>(mesh, geometry);
    scratch_bytes_ =
        greater(backend.scratch_bytes(CountSlots<Count>{nullptr, geometry.max_slots, geometry.experts}),
                backend.scratch_bytes(row_calls_->largest_count()));
    if (heaviest_) scratch_bytes_ = greater(scratch_bytes_, backend.scratch_bytes(heaviest_->sizes()));
    workspace_bytes = lay_out_workspace(nullptr);
    if (mesh.options().own_workspace) workspace_ = backend.allocate(workspace_bytes, 256, false);
    if (!Backend::one_address_space || workspace_bytes == 0) return;
    Schedule barrier({geometry.me, workspace_bytes}, nullptr);
    add_barrier(barrier, geometry.ranks);
    workspace_check_.emplace(backend, Options{.own_workspace = false}, "moe route", std::move(barrier));
  }

  NamedBuffer workspace() const { return NamedBuffer::workspace(workspace_in_use_, workspace_bytes); }

  /// Takes the call's workspace, stream and timeout.
  Worker<Backend> begin(const char* name, const Resources<typename Backend::Stream>& with) {
    const Worker call(backend, name, with, timeout_);
    if (is_unfinished || row_calls_->is_in_flight())
      call.template refuse<UsageError>(
          {"a step of this router is still in flight. Wait for it, or prepare a second router."});
    std::byte* const block = call.choose_workspace(with.workspace, workspace_.data(), workspace_bytes);
    if (block != workspace_in_use_) lay_out_workspace(workspace_in_use_ = block);
    return call;
  }

  void check_routed(const ArgumentChecks& call) const {
    if (tokens >= 0) return;
    if (is_unfinished) call.refuse<UsageError>({"the routing is still in flight. Wait for it first."});
    call.refuse<UsageError>(
        {"there is no routing. Call route, or dispatch with ids, first.",
         on_host.fault->message != nullptr ? " The last one failed: " + to_text(*on_host.fault) : ""});
  }

  /// A table with an entry for each slot of so many tokens.
  void check_slots(const ArgumentChecks& call, const NamedBuffer& table, Index token_count) const {
    if (table.buffer.extents != make_dims(token_count, geometry.top_k))
      call.refuse<ShapeError>({"the ", table.name, " have shape ", table.buffer.extents, ", but there are ",
                               token_count, " tokens and top_k is ", geometry.top_k, "."});
    call.check_flat(table);
    if (workspace_bytes > 0) call.check_memory({table}, {workspace()});
  }

  /// Checks the shapes of a call's tokens and rows.
  Transfer transfer_of(const ArgumentChecks& call, const ElementType& type, const Buffer& of_tokens,
                       Index token_count, const Buffer& of_rows, Index row_count) const {
    const Index columns = of_tokens.extents[1];
    if (of_tokens.extents[0] != token_count || of_rows.extents[1] != columns)
      call.refuse<ShapeError>({"the tokens have shape ", of_tokens.extents, " and the rows ", of_rows.extents,
                               ", but the ids are of ", token_count,
                               " tokens, and both must be equally wide."});
    if (of_rows.extents[0] < row_count)
      call.refuse<ShapeError>({"the buffer has ", of_rows.extents[0], " rows, but the routing needs ",
                               row_count, ". Ask rows()."});
    if (columns > geometry.max_row_bytes / type.bytes)
      call.refuse<ShapeError>({"a row has ", columns, " elements of ", type.bytes,
                               " bytes, but Config::max_row_bytes is ", geometry.max_row_bytes, "."});
    const auto array_of = [&](const Buffer& view) {
      const Index size = view.extents.product();
      if (size > 0 && (view.data == nullptr || (columns > 1 && view.strides[1] != 1)))
        call.refuse<UsageError>(
            {"a view of shape ", view.extents, " is null, or the elements of its rows do not adjoin."});
      return RowArray{view.data, size > columns ? view.strides[0] * type.bytes : 0};
    };
    const Index slots = token_count * geometry.top_k;
    return {type, columns, array_of(of_tokens), slots, geometry.top_k, array_of(of_rows), row_count};
  }

  /// If it `Starts`, it leaves the counts on their way, and returns a RouteRequest.
  template <bool Starts, class Id, class Weight = void>
  auto route(const std::shared_ptr<RouterState>& self, const Worker<Backend>& worker, const Id* ids,
             Index token_count, Index room, const Weight* weights = nullptr) {
    tokens = -1;
    dots.reset();
    routing_ = {nullptr, token_count, lesser(room, geometry.max_rows)};
    if constexpr (Starts) begin_marked(worker);
    if (workspace_check_) {
      workspace_check_->take(
          {{workspace_in_use_, static_cast<std::size_t>(workspace_bytes)}, worker.stream, worker.timeout});
      workspace_check_->bind();
      workspace_check_->template run<Arithmetic<std::byte>>();
    }
    if constexpr (!std::is_void_v<Weight>) {
      if (heaviest_) {
        const auto& drop = heaviest_->share(worker, ids, weights, token_count * geometry.top_k, scratch_);
        count<Starts, Index>(worker, drop.kept_ids, drop);
      }
    }
    if (std::is_void_v<Weight> || !heaviest_) count<Starts>(worker, ids);
    if (!Starts || (Backend::stream_ordered && geometry.fixed)) {
      std::exchange(last_step_, nullptr)(*this, worker);
      link(worker);
    }
    if constexpr (Starts) {
      mark_.record(worker.stream);
      if constexpr (Backend::stream_ordered)
        return RouteRequest(self);
      else
        return RouteRequest(self, expert_counts_.start_sharing(worker));
    }
  }

  void dispatch(const Worker<Backend>& worker, const Transfer& transfer) { run<void>(worker, transfer); }
  /// A combine, or a dispatch if `T` is void.
  template <class T>
  void run(const Worker<Backend>& worker, const Transfer& transfer) {
    link(worker);
    row_calls_->template run<T>(worker, transfer, on_host);
  }
  template <class T>
  auto start(const std::shared_ptr<RouterState>& self, const Worker<Backend>& worker,
             const Transfer& transfer, bool is_second = false) {
    link(worker);
    return row_calls_->template start<T>(self, worker, transfer, on_host, is_second);
  }

  /// Two dispatches, which the `task` follows if there is one.
  template <class... Task>
  RowsRequest start_both(const std::shared_ptr<RouterState>& self, const Worker<Backend>& worker,
                         const Transfer& first, const Transfer& second, const Task&... task) {
    begin_marked(worker);
    auto one = start<void>(self, worker, first);
    auto other = start<void>(self, worker, second, true);
    if constexpr (Backend::stream_ordered) {
      (worker.perform(task), ...);
    } else {
      (keep_for_last_step(task), ...);
    }
    mark_.record(worker.stream);
    return RowsRequest(self, std::move(one), std::move(other));
  }

  // For a RequestWithLastStep.

  StreamMark<Backend>* mark() { return &mark_; }
  void last_step() {
    if (last_step_ != nullptr && started_by_) std::exchange(last_step_, nullptr)(*this, *started_by_);
  }

 private:
  void agree(const Device& mesh) const {
    const auto all = gather_lines(mesh, "prepare_router", std::vector{geometry.digest});
    const auto other =
        std::ranges::find_if(all, [&](std::uint64_t theirs) { return theirs != geometry.digest; });
    if (other != all.end())
      fail<MismatchError>({"ranks disagree on a router: rank ", geometry.me, " has ", geometry.description(),
                           ", but rank ", other - all.begin(), " has another moe::Config."});
  }

  void allocate_tables() {
    const Index lengths = 2 * row_calls_->most_messages();
    const Index summary_bytes = on_host.lay_out(BumpAllocator(), geometry, lengths);
    host_summary_.resize(static_cast<std::size_t>(summary_bytes));
    on_host.lay_out(BumpAllocator(host_summary_.data()), geometry, lengths);
    const auto lay_out = [&](BumpAllocator allocator) {
      tables.summary.lay_out(BumpAllocator(allocator.take<std::byte>(summary_bytes)), geometry, lengths);
      tables.by_owner = allocator.take<Replica>(std::ssize(geometry.by_owner));
      tables.first_rows = allocator.take<Place>(std::ssize(geometry.by_owner));
      tables.replica_start = allocator.take<Count>(geometry.experts + 1);
      tables.owner_start = allocator.take<Count>(geometry.ranks + 1);
      tables.shares = allocator.take<Share>(geometry.experts);
      tables.places = allocator.take<Place>(geometry.max_slots);
      tables.padding = allocator.take<Place>(geometry.most_padding());
      row_calls_->lay_out_tables(allocator, tables);
      for (std::byte*& row : row_numbers)
        row = allocator.take<std::byte>(geometry.max_rows * Index{sizeof(double)});
      if (geometry.scale_block > 0) {
        quantized_tokens = allocator.take<std::byte>(geometry.max_tokens * geometry.max_row_bytes);
        token_scales = allocator.take<float>(geometry.max_tokens *
                                             ceil_div(geometry.max_row_bytes, geometry.scale_block));
      }
      return allocator.bytes();
    };
    memory_ = backend.allocate(lay_out(BumpAllocator()), 256, true);
    lay_out(BumpAllocator(memory_.data()));
    if (row_calls_->set_fixed_lengths(on_host.lengths))
      upload_all(backend, tables.summary.lengths, std::vector(on_host.lengths, on_host.lengths + lengths));
    upload_all(backend, tables.by_owner, geometry.by_owner);
    upload_all(backend, tables.owner_start, geometry.owner_start);
    upload_all(backend, tables.replica_start, geometry.replica_start);
    tables.expert_counts = expert_counts_.table;
    tables.turns = expert_counts_.turns;
    tables.progress = expert_counts_.progress;
  }

  Index lay_out_workspace(std::byte* block) {
    BumpAllocator allocator(block);
    scratch_ = allocator.take<std::byte>(scratch_bytes_);
    if (heaviest_) heaviest_->lay_out(allocator);
    row_calls_->lay_out_workspace(allocator);
    return allocator.bytes();
  }

  void begin_marked(const Worker<Backend>& worker) {
    last_step_ = nullptr;
    started_by_.emplace(worker);
    marked_ = geometry.signature(worker.name());
    mark_.begin(marked_, worker);
  }

  template <class Task>
  void keep_for_last_step(const Task& task) {
    static_assert(sizeof(Task) <= sizeof(last_task_) && std::is_trivially_copyable_v<Task>);
    ::new (last_task_) Task(task);
    last_step_ = [](RouterState& own, const Worker<Backend>& worker) {
      worker.perform(*std::launder(reinterpret_cast<const Task*>(own.last_task_)));
    };
  }

  template <class Id>
  auto placing() const {
    return sequence_of(EachItem{geometry.experts, GrantRows{tables}},
                       EachItem{geometry.ranks, StackRows{tables}},
                       EachItem{geometry.most_padding(), FindPadding{tables}},
                       EachItem{slots(), PlaceSlots<Id>{static_cast<const Id*>(routing_.ids), tables}});
  }
  Index slots() const { return routing_.tokens * geometry.top_k; }

  /// The first part of a routing. It sets the second as the last step. A GPU places the slots at once, and
  /// links them in the same launch if the rest of the routing follows before the workspace can be used by
  /// another.
  template <bool Starts, class Id>
  void count(const Worker<Backend>& worker, const Id* ids, const auto&... earlier) {
    routing_.ids = ids;
    expert_counts_.count(worker, !Starts || Backend::stream_ordered, ids, slots(), scratch_, routing_.tokens,
                         routing_.room, earlier...);
    if constexpr (Starts || !Backend::stream_ordered) {
      routing_.link_slots = [](RouterState& own, const Worker<Backend>& on) {
        const Index lengths =
            own.row_calls_->link_slots(on, own.tables, own.on_host, own.slots(), own.scratch_);
        if (lengths > 0 && (own.row_calls_->on_host || !own.geometry.fixed)) own.read_summary(on, lengths);
      };
      if constexpr (Backend::stream_ordered) worker.fuse(tables.progress, placing<Id>());
    } else {
      routing_.lengths = row_calls_->link_slots(worker, tables, on_host, slots(), scratch_, placing<Id>());
    }
    last_step_ = [](RouterState& own, const Worker<Backend>& on) {
      if constexpr (!Backend::stream_ordered) on.perform(own.template placing<Id>());
      if (own.row_calls_->on_host || !own.geometry.fixed) own.read_summary(on, own.routing_.lengths);
      own.rows = own.geometry.fixed ? own.routing_.room : own.on_host.rows[own.geometry.me];
      own.tokens = own.routing_.tokens;
    };
  }

  /// The last part of a routing, which tells ranks that exchange messages where their rows go. It is
  /// collective, so after a started routing it is left to the next step.
  void link(const Worker<Backend>& worker) {
    if (std::exchange(routing_.is_linked, true)) return;
    if (routing_.link_slots != nullptr) routing_.link_slots(*this, worker);
    row_calls_->link_rows(worker, on_host, rows);
  }

  void read_summary(const Worker<Backend>& worker, Index lengths) {
    worker.download(host_summary_.data(), reinterpret_cast<const std::byte*>(tables.summary.fault),
                    reinterpret_cast<std::byte*>(on_host.lengths + lengths) - host_summary_.data());
    if (on_host.fault->message != nullptr) raise_fault(*on_host.fault, geometry.me);
  }

  struct Routing {
    const void* ids = nullptr;
    Index tokens = 0;
    Index room = 0;
    Index lengths = 0;
    bool is_linked = false;
    void (*link_slots)(RouterState&, const Worker<Backend>&) = nullptr;  // unless that has been done
  };

  Routing routing_;
  void (*last_step_)(RouterState&, const Worker<Backend>&) = nullptr;
  alignas(Index) std::byte last_task_[sizeof(WeighRows<double>)] = {};
  std::optional<Worker<Backend>> started_by_;
  Signature marked_;
  std::chrono::milliseconds timeout_;
  std::byte* workspace_in_use_ = nullptr;
  std::vector<std::byte> host_summary_;
  std::byte* scratch_ = nullptr;
  Index scratch_bytes_ = 0;
  typename Backend::Memory memory_;
  typename Backend::Memory workspace_;
  ExpertCounts<Device> expert_counts_;
  std::unique_ptr<HeaviestSlots<Device>> heaviest_;
  std::optional<Call<Backend>> workspace_check_;  // the direct executor sees threads that share a workspace
  std::unique_ptr<RowCalls<Backend>> row_calls_;  // made once ranks have agreed
  StreamMark<Backend> mark_;
};

}  // namespace shardwright::detail::moe
