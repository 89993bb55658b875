// SPDX-License-Identifier: MIT
// A prepared move: planned and allocated once, and then run on any views.
#pragma once

#include "shardwright/ops/tensor.hpp"
#include "shardwright/plan/plan.hpp"

namespace shardwright::detail {

/// A move, and how a call to it is named and checked.
struct Recipe {
  Signature signature;  ///< without the type and the shape
  Move move;
  Dims largest;
  bool resizable = false;  ///< calls may bring smaller shapes
  bool in_place = false;   ///< one side may be the part of the other that has the same global indices
};

/// There are `hosts` only if they matter. The public header of a back end that spans hosts includes
/// plan/hosts.hpp, so that other programs need not compile it.
template <class Planner, class BackendType>
Schedule schedule_for(const BackendType& backend, [[maybe_unused]] const List<int>& hosts, const Move& move,
                      const Dims& shape, Arena* arena = nullptr) {
  if constexpr (BackendType::spans_hosts && !is_stepwise<Planner>)
    if (!hosts.empty()) return schedule_across(hosts.all(), move, shape, backend.rank(), arena);
  return schedule_of<Planner, !BackendType::one_address_space>(move, shape, backend.rank(), arena);
}

/// The part of a prepared move that depends on no element type.
template <class BackendType>
class MoveCall : public Call<BackendType> {
 public:
  /// `first` is the schedule for the largest shape on `hosts`.
  [[gnu::cold]] MoveCall(const BackendType& group, const Options& options, Recipe&& recipe,
                         const ElementType& type, Schedule&& first, List<int>&& hosts = {})
      : Call<BackendType>(group, options, recipe.signature.of(type, recipe.largest),
                          (first.set_type(type), std::move(first)),
                          recipe.resizable ? recipe.largest.product() : 0),
        recipe_(std::move(recipe)),
        hosts_(std::move(hosts)),
        reads_input_(recipe_.move.from.holds_anything(group.rank())),
        largest_owners_(this->schedule.only_relays_scratch ? Owners::holders : Owners::receivers) {
    if (recipe_.resizable) this->arena.reserve(planning_bytes(recipe_.move, recipe_.largest));
    describe_parts();
  }

  template <class Planner>
  void resize(const Dims& shape) {
    if (!loaded_ || shape != this->signature.shape) plan_again<Planner>(shape);
  }

  /// Arguments that have passed once are not checked again. `Planner` is void if the shape is a constant, and
  /// `shape` is null for the largest.
  template <class Planner>
  [[gnu::noinline]] void check(const Buffer& in, const Buffer& out, const Dims* shape,
                               const Resources<typename BackendType::Stream>& with) {
    Refusal refusal(this->backend);
    is_plain_ = false;
    this->take(with);
    if constexpr (!std::is_void_v<Planner>) resize<Planner>(shape != nullptr ? *shape : recipe_.largest);
    if (!this->is_bound() || (reads_input_ && in != this->buffers[input_buffer]) ||
        out != this->buffers[output_buffer])
      check_and_bind(in, out);
    refusal.dismiss();
    is_plain_ = shape == nullptr && is_default(with);
  }

  /// Whether `check` with no shape would change nothing.
  template <class In, class Out>
  [[gnu::always_inline]] bool repeats(const In& in, const Out& out,
                                      const Resources<typename BackendType::Stream>& with) const {
    return is_plain_ && !this->in_flight && is_default(with) &&
           is_buffer_of(out, this->buffers[output_buffer]) &&
           (!reads_input_ || is_buffer_of(in, this->buffers[input_buffer]));
  }

  /// Those of the output, at the largest shape.
  const SharedHoldings& result_holdings() {
    if (result_holdings_ == nullptr)
      result_holdings_ =
          holdings_of(recipe_.move.to, recipe_.largest, this->signature.type.bytes, this->backend.rank());
    return result_holdings_;
  }

 private:
  static bool is_default(const Resources<typename BackendType::Stream>& with) {
    return with.workspace.data() == nullptr && !with.stream && !with.timeout;
  }

  void describe_parts() {
    this->describe_peers([this](int rank, int buffer) {
      return (buffer == input_buffer ? recipe_.move.from : recipe_.move.to)
          .local_dims(this->signature.shape, rank);
    });
  }

  template <class Planner>
  [[gnu::noinline]] void plan_again(const Dims& shape) {
    for (int dim = 0; dim < shape.count; ++dim)
      if (shape[dim] > recipe_.largest[dim])
        this->template refuse<ShapeError>(
            {"shape ", shape, " exceeds ", recipe_.largest, ", the largest that the call was prepared for."});
    recipe_.move.check(shape);
    loaded_ = false;
    this->unbind();
    this->execution.unload();
    this->schedule = {};
    this->arena.reset();
    // Holders need scratch, which was sized for the largest shape alone.
    recipe_.move.owners = shape == recipe_.largest ? largest_owners_ : Owners::receivers;
    this->schedule = schedule_for<Planner>(this->backend, hosts_, recipe_.move, shape, &this->arena);
    this->schedule.set_type(this->signature.type);
    this->signature.shape = shape;
    this->execution.load(this->schedule);
    describe_parts();
    loaded_ = true;
  }

  [[gnu::noinline]] void check_and_bind(const Buffer& in, const Buffer& out) {
    const Index width = this->signature.type.bytes;
    const Buffer none{nullptr, {in.extents.count}, {in.extents.count}};
    if (reads_input_) this->check_extents("input", in, this->schedule.buffers[input_buffer].extents);
    this->check_extents("output", out, this->schedule.buffers[output_buffer].extents);
    if (reads_input_ && recipe_.in_place && is_in_place(in, out)) {
      this->check_memory({},
                         {scatters() ? NamedBuffer("input", in, width) : NamedBuffer("output", out, width),
                          this->workspace()});
    } else {
      this->check_memory({{"input", reads_input_ ? in : none, width}},
                         {{"output", out, width}, this->workspace()});
    }
    this->bind(reads_input_ ? in : none, out);
  }

  bool scatters() const { return recipe_.move.to.on[0].kind == Kind::shard; }

  /// @pre The move has one axis and plain cuts, and one of its sides is whole.
  bool is_in_place(const Buffer& in, const Buffer& out) const {
    const Placement& part = (scatters() ? recipe_.move.to : recipe_.move.from).on[0];
    const Buffer& whole = scatters() ? in : out;
    const Index start = part.kind == Kind::shard
                            ? chunk(whole.extents[part.dim], this->backend.size(), this->backend.rank()).start
                            : 0;
    return is_slice_of(scatters() ? out : in, whole, part.dim, start, this->signature.type.bytes);
  }

  Recipe recipe_;
  List<int> hosts_;
  SharedHoldings result_holdings_;
  bool reads_input_;
  Owners largest_owners_;
  bool loaded_ = true;
  bool is_plain_ = false;  // the last check passed, with no shape and no resources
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
  explicit Prepared(std::shared_ptr<MoveCall<BackendType>> call) : call_(std::move(call)) {}
  Prepared(Prepared&&) noexcept = default;
  Prepared& operator=(Prepared&&) noexcept = default;

  /// Enough for every shape that it accepts.
  std::int64_t workspace_bytes() const { return prepared_state(call_).workspace_bytes; }

  /// Moves a tensor of the shape that it was prepared for. On a host back end the output is complete on
  /// return; on a GPU, when the stream has passed the call.
  /// @throws ShapeError, UsageError before anything is sent or written.
  void operator()(In in, Out out, const With& with = {}) {
    checked(in, out, nullptr, with)->template run<A>();
  }

  /// The same for a global `shape` that is nowhere larger.
  void operator()(In in, Out out, const ShapeType& shape, const With& with = {}) {
    checked(in, out, &shape, with)->template run<A>();
  }

  template <class... Argument>
    requires HasTensor<Argument...>
  void operator()(Argument&&...) {
    refuse_tensor<Argument...>();
  }

  /// Ranks start calls in the same order, and may wait for them in any.
  Request start(In in, Out out, const With& with = {}) { return Request(checked(in, out, nullptr, with)); }
  Request start(In in, Out out, const ShapeType& shape, const With& with = {}) {
    return Request(checked(in, out, &shape, with));
  }

 private:
  const std::shared_ptr<MoveCall<BackendType>>& checked(In in, Out out, const ShapeType* shape,
                                                        const With& with) {
    if (shape != nullptr || !prepared_state(call_).repeats(in, out, with)) check(in, out, shape, with);
    return call_;
  }
  [[gnu::noinline]] void check(In in, Out out, const ShapeType* shape, const With& with) {
    const Dims dims = shape != nullptr ? dims_of(*shape) : Dims();
    using Replanner = std::conditional_t<ShapeType::is_constant, void, Planner>;
    prepared_state(call_).template check<Replanner>(buffer_of(in), buffer_of(out), shape ? &dims : nullptr,
                                                    with);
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
      "this element type cannot be reduced in this way. Partial and the reductions take integers, "
      "float, double, Half and BFloat16. Max and Min take bool too, and the others complex numbers.");
  return is_element<T>() && can_reduce(family_of<T>, Reduction);
}

/// Runs a prepared call, and is complete on return on every back end.
template <class BackendType, class PreparedType, class... Argument>
void run_to_end(PreparedType&& call, const Argument&... arguments) {
  if constexpr (BackendType::stream_ordered) {
    call.start(arguments...).wait();
  } else {
    call(arguments...);
  }
}

/// Plans `recipe` for this rank. A `Stored` ConstantPlan has the schedule for links that are all alike.
template <class Planner, class Stored = void, class BackendType>
[[gnu::noinline]] std::shared_ptr<MoveCall<BackendType>> prepare_move(const BackendType& backend,
                                                                      const Options& options, Recipe&& recipe,
                                                                      const ElementType& type) {
  check_shape(recipe.largest, type.bytes);
  List<int> hosts;
  Schedule first;
  if constexpr (!std::is_void_v<Stored>) first = Stored::pick_up(backend.rank());
  if constexpr (std::is_void_v<Stored> || BackendType::spans_hosts) {
    recipe.move.check(recipe.largest);
    if constexpr (BackendType::spans_hosts)
      if (hosts_matter(backend.hosts().all(), recipe.move, recipe.largest)) hosts = backend.hosts();
    if (std::is_void_v<Stored> || !hosts.empty())
      first = schedule_for<Planner>(backend, hosts, recipe.move, recipe.largest);
  }
  return with_memory_limit([&] {
    return std::make_shared<MoveCall<BackendType>>(backend, options, std::move(recipe), type,
                                                   std::move(first), std::move(hosts));
  });
}

}  // namespace shardwright::detail
