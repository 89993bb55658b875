// SPDX-License-Identifier: MIT
// A prepared move: planned and allocated once, and then run on any views.
#pragma once

#include "shardwright/layout/text.hpp"
#include "shardwright/ops/call.hpp"
#include "shardwright/plan/plan.hpp"

namespace shardwright::detail {

/// A move, and how a call to it is named and checked.
struct Recipe {
  std::string name;
  Move move;
  Dims largest;
  bool resizable = false;  ///< calls may bring smaller shapes
  bool in_place = false;   ///< the input may be the part of the output that has the same global indices
};

/// The part of a prepared move that depends on no element type.
template <class BackendType>
class MoveCall : public Call<BackendType> {
 public:
  MoveCall(const BackendType& group, const Options& options, Recipe recipe, const ElementType& type,
           Schedule first)
      : Call<BackendType>(group, options, {text({recipe.name, " of ", to_text(type)}), recipe.largest},
                          std::move(first), {type.bytes, recipe.resizable ? recipe.largest.product() : 0}),
        recipe_(std::move(recipe)),
        width_(type.bytes),
        reads_input_(recipe_.move.from.holds_anything(group.rank())),
        largest_owners_(this->schedule.only_relays_scratch ? Owners::holders : Owners::receivers) {
    if (recipe_.resizable) this->arena.reserve(planning_bytes(recipe_.move, recipe_.largest));
  }

  const Dims& largest() const { return recipe_.largest; }

  template <class Planner>
  void resize(const Dims& shape) {
    if (loaded_ && shape == this->signature.shape) return;
    for (int dim = 0; dim < shape.count; ++dim)
      if (shape[dim] > recipe_.largest[dim])
        this->template refuse<ShapeError>(
            {"shape ", shape, " exceeds ", recipe_.largest, ", the largest that the call was prepared for."});
    recipe_.move.check(shape);
    loaded_ = false;
    checked_.reset();
    this->execution.unload();
    this->schedule = {};
    this->arena.reset();
    // Holders need scratch, which was sized for the largest shape alone.
    recipe_.move.owners = shape == recipe_.largest ? largest_owners_ : Owners::receivers;
    this->schedule = schedule_of<Planner>(recipe_.move, shape, this->backend.rank(), &this->arena);
    this->signature.shape = shape;
    this->execution.load(this->schedule);
    loaded_ = true;
  }

  /// Arguments that have passed once are not checked again.
  const Arguments& check(const Buffer& in, const Buffer& out, std::span<std::byte> given_workspace) {
    const Buffer none{nullptr, {in.extents.count}, {in.extents.count}};
    const Arguments arguments{{reads_input_ ? in : none, out}, this->choose_workspace(given_workspace)};
    if (checked_ != arguments) {
      if (reads_input_) this->check_extents("input", in, this->schedule.input);
      this->check_extents("output", out, this->schedule.output);
      this->check_memory(arguments, this->workspace_bytes, recipe_.in_place && is_in_place(in, out));
      checked_ = arguments;
    }
    return *checked_;
  }

 private:
  /// @pre The move has one axis and plain cuts, and its target is Replicate.
  bool is_in_place(const Buffer& in, const Buffer& out) const {
    const Placement& from = recipe_.move.from.on[0];
    Index offset = 0;
    if (from.kind == Kind::shard)
      offset = chunk(out.extents[from.dim], this->backend.size(), this->backend.rank()).start *
               out.strides[from.dim];
    for (int dim = 0; dim < in.extents.count; ++dim)
      if (in.extents[dim] > 1 && in.strides[dim] != out.strides[dim]) return false;
    return reinterpret_cast<std::uintptr_t>(in.data) - reinterpret_cast<std::uintptr_t>(out.data) ==
           static_cast<std::uintptr_t>(offset * width_);
  }

  Recipe recipe_;
  Index width_;
  bool reads_input_;
  Owners largest_owners_;
  bool loaded_ = true;
  std::optional<Arguments> checked_;
};

/// Movable, and empty when default-constructed. It keeps its mesh's connection alive. Its calls are
/// collective and allocate nothing, and one at a time may be in flight.
template <class T, class ShapeType, class BackendType, class Planner, class A>
class Prepared {
  using In = View<const T, ShapeType::dims>;
  using Out = View<T, ShapeType::dims>;
  using With = Resources<typename BackendType::Stream>;

 public:
  using Request = detail::Request<BackendType, A>;

  Prepared() = default;
  Prepared(const BackendType& backend, const Options& options, Recipe recipe, Schedule first)
      : call_(std::make_shared<MoveCall<BackendType>>(backend, options, std::move(recipe), element_type<T>,
                                                      std::move(first))) {}
  Prepared(Prepared&&) noexcept = default;
  Prepared& operator=(Prepared&&) noexcept = default;

  /// Enough for every shape that it accepts.
  std::int64_t workspace_bytes() const { return prepared_state(call_).workspace_bytes; }

  /// Moves a tensor of the shape that it was prepared for. On a host back end the output is complete on
  /// return; on a GPU, when the stream has passed the call.
  /// @throws ShapeError, UsageError before anything is sent or written.
  void operator()(In in, Out out, const With& with = {}) { run(in, out, nullptr, with); }

  /// The same for a global `shape` that is nowhere larger.
  void operator()(In in, Out out, const ShapeType& shape, const With& with = {}) {
    run(in, out, &shape, with);
  }

  template <class... Argument>
    requires HasTensor<Argument...>
  void operator()(Argument&&...) {
    refuse_tensor<Argument...>();
  }

  /// Ranks start calls in the same order, and may wait for them in any.
  Request start(In in, Out out, const With& with = {}) { return start(in, out, nullptr, with); }
  Request start(In in, Out out, const ShapeType& shape, const With& with = {}) {
    return start(in, out, &shape, with);
  }

 private:
  const Arguments& check(In in, Out out, const ShapeType* shape, const With& with) {
    MoveCall<BackendType>& call = prepared_state(call_);
    Refusal refusal(call.backend);
    call.check_idle();
    if constexpr (!ShapeType::is_constant)
      call.template resize<Planner>(shape != nullptr ? dims_of(*shape) : call.largest());
    const Arguments& arguments = call.check(buffer_of(in), buffer_of(out), with.workspace);
    refusal.dismiss();
    return arguments;
  }

  void run(In in, Out out, const ShapeType* shape, const With& with) {
    const Arguments& arguments = check(in, out, shape, with);
    call_->template run<A>(arguments, with);
  }

  Request start(In in, Out out, const ShapeType* shape, const With& with) {
    const Arguments& arguments = check(in, out, shape, with);
    call_->template start<A>(arguments, with);
    return Request(call_);
  }

  std::shared_ptr<MoveCall<BackendType>> call_;
};

template <class T>
inline constexpr bool divides_evenly =
    family_of<T> != Family::signed_integer && family_of<T> != Family::unsigned_integer;

template <class T, Op Reduction>
constexpr bool is_reducible() {
  static_assert(
      can_reduce(family_of<T>, Reduction),
      "this element type cannot be reduced in this way. Partial and the reductions take integers (not bool), "
      "float, double, Half, BFloat16 and, except for Max and Min, complex numbers.");
  return is_element<T>() && can_reduce(family_of<T>, Reduction);
}

/// Plans `recipe` for this rank.
template <class PreparedType, class Planner, class Device>
PreparedType prepare_recipe(const Device& mesh, Recipe recipe, Index width) {
  check_shape(recipe.largest, width);
  recipe.move.check(recipe.largest);
  Schedule first = schedule_of<Planner>(recipe.move, recipe.largest, mesh.rank());
  return {mesh.backend(), mesh.options(), std::move(recipe), std::move(first)};
}

/// The mesh of a call that is prepared and run in one go, and so cannot be given a workspace.
template <class Device>
Device with_own_workspace(const Device& mesh) {
  Options options = mesh.options();
  options.own_workspace = true;
  return mesh.with_options(options);
}

}  // namespace shardwright::detail
