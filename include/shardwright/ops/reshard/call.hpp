// SPDX-License-Identifier: MIT
// A reshard's call, and how the views that it is given become its schedule's buffers.
#pragma once

#include "shardwright/core/block_scales.hpp"
#include "shardwright/ops/last_step.hpp"
#include "shardwright/ops/reshard/block_tables.hpp"
#include "shardwright/ops/reshard/plan.hpp"

namespace shardwright::detail::reshard {

/// Of a paged view it gives the pool.
inline Buffer buffer_for(const ArgumentChecks& call, const BufferSpec& spec, const char* name,
                         const DynView& view) {
  const auto& given = Inside::of(view);
  const ElementType& type = spec.type;
  const Index bytes = spec.extents.product() * type.bytes;
  const Buffer dense{bytes == 0 ? nullptr : given.buffer.data, spec.extents, spec.extents.dense_strides()};
  if (given.bytes >= 0 && given.bytes != bytes)
    call.refuse<ShapeError>({"the ", name, " has ", given.bytes, " bytes, but this rank's part has shape ",
                             spec.extents, " and ", bytes, " bytes."});
  if (bytes == 0 && (given.bytes == 0 || given.paged_dim >= 0 || given.buffer.extents.product() == 0))
    return dense;
  if (given.bytes < 0) {
    if (given.paged_dim < 0) call.check_extents(name, given.buffer, spec.extents);
    if (given.type.bytes != type.bytes ||
        (given.type != type && type.family != Family::opaque && type.family != Family::boolean))
      call.refuse<UsageError>(
          {"the ", name, " is a view of ", to_text(given.type), ", but the list says ", to_text(type), "."});
  }
  const Index alignment =
      type.family == Family::opaque ? 1 : type.bytes / (type.family == Family::complex ? 2 : 1);
  if (address_of(given.buffer.data) % alignment != 0)
    call.refuse<UsageError>({"the ", name, " is not aligned for ", to_text(type), "."});
  if (spec.role == BufferRole::output && given.is_const)
    call.refuse<UsageError>({"the ", name, " is const."});
  return given.bytes < 0 ? given.buffer : dense;
}

template <class BackendType>
class ListCall : public Call<BackendType> {
 public:
  Index bytes_between_hosts = 0;
  bool is_unfinished = false;  ///< see RequestWithLastStep

  ListCall(const BackendType& group, const Options& options, const Signature& call, ListPlan&& plan)
      : Call<BackendType>(group, options, call, plan.schedule(), ListPlanner::longest_stream(plan.entries)),
        plan_(std::move(plan)),
        list_digest_(call.digest),
        views_(static_cast<std::size_t>(plan_.views)),
        inputs_(static_cast<std::size_t>(plan_.inputs)) {
    spans_.reserve(plan_.arrays.size() + 1);
    arrays_.grow_to(std::ssize(plan_.arrays));
    describe_parts();
    if (plan_.steps.empty()) return;
    own_memory_ = group.allocate(lay_out_own_arrays(), 256, false);
    lay_out_own_arrays();
    mark_.emplace(group, options);
  }

  const ListPlan& plan() const { return plan_; }

  // The steps around the schedule. On a GPU, `after_start` enqueues the last.

  void before_start() {
    if (!mark_ || !worker_) return;
    mark_->begin(this->signature, *worker_);
    take_steps(BufferRole::input);
  }
  void after_start() {
    if (!mark_ || !worker_ || !BackendType::stream_ordered) return;
    take_steps(BufferRole::output);
    mark_->record(worker_->stream);
  }
  StreamMark<BackendType>* mark() { return mark_ ? &*mark_ : nullptr; }
  void last_step() {
    if (!BackendType::stream_ordered) take_steps(BufferRole::output);
  }

  /// Views that have passed once are not checked again. `shapes` is null for the largest.
  void check(std::span<const DynView> inputs, std::span<const DynView> outputs, const Shapes* shapes,
             const Resources<typename BackendType::Stream>& with) {
    Refusal refusal(this->backend);
    if (is_unfinished) this->refuse_in_flight();
    this->take(with);
    if (mark_) worker_.emplace(this->backend, "reshard", with, this->timeout());
    if (!is_loaded_ || !plan_.has_shapes(shapes)) with_memory_limit([&] { plan_again(shapes); });
    if (inputs.size() != inputs_ || outputs.size() != views_.size() - inputs_)
      this->template refuse<UsageError>({"the call has ", inputs.size(), " inputs and ", outputs.size(),
                                         " outputs, but the list has ", inputs_, " and ",
                                         views_.size() - inputs_,
                                         ". Pass an empty DynView where the rank holds nothing."});
    if (!this->is_bound() || !std::equal(inputs.begin(), inputs.end(), views_.data()) ||
        !std::equal(outputs.begin(), outputs.end(), views_.data() + inputs_) || !tables_.are_unchanged()) {
      this->unbind();
      std::ranges::copy(outputs, std::ranges::copy(inputs, views_.begin()).out);
      with_memory_limit([this] { check_views(); });
      this->bind();
    }
    refusal.dismiss();
  }

 private:
  struct Span {
    Footprint footprint;
    const char* name;
    bool is_written;
    int table = -1;
  };

  void describe_parts() {
    this->describe_peers([this](int rank, int buffer) { return plan_.array(buffer).extents(rank); });
  }

  /// Those that are no view. Returns their bytes.
  Index lay_out_own_arrays() {
    Index bytes = 0;
    for (int i = 0; i < arrays_.size(); ++i) {
      const Array& array = plan_.array(i);
      if (array.view >= 0) continue;
      const Dims extents = array.extents(this->schedule.rank);
      arrays_[i] = {own_memory_.data() == nullptr ? nullptr : own_memory_.data() + bytes, extents,
                    extents.dense_strides()};
      bytes = lesser(bytes + round_up(extents.product() * array.type.bytes, 256), max_elements / 2);
    }
    return bytes;
  }

  void take_steps(BufferRole side) const {
    if (!worker_) return;
    for (const BlockStep& step : plan_.steps)
      if (plan_.array(step.floats).role == side && arrays_[step.floats].extents.product() > 0)
        worker_->perform(ScaleBlocks(step.quantizes, *step.block, format_of(plan_.array(step.floats).type),
                                     arrays_[step.floats], format_of(plan_.array(step.values).type),
                                     arrays_[step.values], arrays_[step.scales]));
  }

  [[gnu::cold]] void plan_again(const Shapes* shapes) {
    is_loaded_ = false;
    this->unbind();
    plan_.set_shapes(*this, shapes);
    this->execution.unload();
    this->schedule = plan_.schedule();
    this->signature.digest = plan_.digest_with_shapes(list_digest_);
    this->execution.load(this->schedule);
    if (const Index needed = this->execution.workspace_bytes(0); needed > this->workspace_bytes)
      this->template refuse<LimitError>({"these shapes need ", needed, " bytes of workspace, and it has ",
                                         this->workspace_bytes, ". Prepare a list for them."});
    describe_parts();
    is_loaded_ = true;
  }

  /// A tensor is in place, as in the collectives, if one side is whole and the other is the rank's own part
  /// of that memory. Then this is that other side's buffer, and else -1.
  int inner_buffer(const ListEntry& entry) const {
    const GroupMove& tensor = *entry.move;
    const int position = tensor.from.position_of(this->schedule.rank);
    if (!tensor.has_one_mesh() || tensor.converts() || tensor.from.layout.grid.axes != 1 || position < 0)
      return -1;
    if (tensor.conversion.accumulates || (tensor.scales() && !tensor.sums())) return -1;
    for (const int side : {entry.input, entry.output})
      if (plan_.array(side).view < 0 || spans_[static_cast<std::size_t>(side)].table >= 0) return -1;
    const bool gathers = tensor.from.layout.on[0].kind == Kind::shard;
    const Placement& part = (gathers ? tensor.from : tensor.to).layout.on[0];
    if ((gathers && tensor.to.layout.on[0].kind == Kind::shard) || part.cut.size() > 1) return -1;
    Index start = 0;
    if (part.kind == Kind::shard) {
      if (part.cut[0].is_periodic() || may_repeat(part.cut)) return -1;
      start =
          share_of(part.cut[0], tensor.shape[part.dim], tensor.from.layout.grid.size, position).main.start;
    }
    const int inner = gathers ? entry.input : entry.output;
    return is_slice_of(arrays_[inner], arrays_[gathers ? entry.output : entry.input], part.dim, start,
                       tensor.source_type.bytes)
               ? inner
               : -1;
  }

  /// Sets the array, and gives its span.
  Span take_view(int number) {
    const Array& array = plan_.array(number);
    if (array.view < 0) return {Footprint(Buffer{nullptr, make_dims(0)}, 1), nullptr, false};
    const DynView& view = views_[static_cast<std::size_t>(array.view)];
    const char* const name = array.name.c_str();
    const BufferSpec spec = number < plan_.buffers
                                ? this->schedule.buffers[number]
                                : BufferSpec{array.role, array.extents(this->schedule.rank), array.type};
    const bool is_written = array.role == BufferRole::output;
    arrays_[number] = buffer_for(*this, spec, name, view);
    Span span{this->footprint_of({name, arrays_[number], spec.type.bytes}, is_written), name, is_written};
    if (Inside::of(view).paged_dim < 0 || spec.extents.product() == 0) return span;
    if (number >= plan_.buffers)
      this->template refuse<UsageError>(
          {"the ", name, " is scaled by blocks on this rank, so it cannot be paged."});
    const Paging paging(*this, name, view, spec.extents);
    span.table = tables_.add(*this, name, paging, is_written);
    arrays_[number] = paging.part(spec.extents[paging.dim]);
    return span;
  }

  void check_views() {
    spans_.clear();
    tables_.clear();
    for (int i = 0; i < arrays_.size(); ++i) spans_.push_back(take_view(i));
    tables_.make_room(this->backend);
    for (int i = 0; i < plan_.buffers; ++i) {
      const int table = spans_[static_cast<std::size_t>(i)].table;
      if (table >= 0) arrays_[i].table = tables_.copy(table, plan_.array(i).type.bytes);
      this->buffers[i] = arrays_[i];
    }
    for (const ListEntry& entry : plan_.entries) {
      const int inner = inner_buffer(entry);
      if (inner < 0) continue;
      const int outer = entry.input + entry.output - inner;
      this->footprint_of({plan_.array(outer).name.c_str(), arrays_[outer], entry.move->source_type.bytes},
                         true);
      spans_[static_cast<std::size_t>(outer)].is_written = true;
      spans_[static_cast<std::size_t>(inner)].name = nullptr;
    }
    std::erase_if(spans_, [](const Span& span) { return span.name == nullptr; });
    spans_.push_back({this->footprint_of(this->workspace(), true), "workspace", true});
    std::ranges::sort(spans_, {}, [](const Span& span) { return span.footprint.begin(); });
    for (auto span = spans_.begin(); span != spans_.end(); ++span)
      for (auto later = span + 1; later != spans_.end() && later->footprint.begin() < span->footprint.end();
           ++later)
        if ((span->is_written || later->is_written) &&
            (span->table < 0 || later->table < 0 || !tables_.are_apart(span->table, later->table)))
          this->check_apart(span->name, span->footprint, later->name, later->footprint);
  }

  ListPlan plan_;
  std::uint64_t list_digest_;
  bool is_loaded_ = true;
  std::vector<DynView> views_;
  std::vector<Span> spans_;
  std::size_t inputs_;
  List<Buffer> arrays_;
  BlockTables<BackendType> tables_;
  typename BackendType::Memory own_memory_;
  std::optional<Worker<BackendType>> worker_;    // of the latest call, if it has steps
  std::optional<StreamMark<BackendType>> mark_;  // last: its destructor may wait for those
};

}  // namespace shardwright::detail::reshard
