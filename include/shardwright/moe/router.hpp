// SPDX-License-Identifier: MIT
// The router: takes tokens to their experts' ranks and the results back, forward and backward.
#pragma once

#include "shardwright/moe/router_state.hpp"
#include "shardwright/moe/weigh_rows.hpp"

namespace shardwright::moe {

/// Movable, and empty when default-constructed. It keeps its mesh's connection alive and remembers its latest
/// routing, so each layer that needs a backward pass has a router of its own.
///
/// Its calls are collective and allocate nothing. On a host back end they are complete on return. On a GPU
/// they enqueue on one stream, or on streams that the caller orders; routing also waits for that stream,
/// except in the fixed form. Tokens and rows may have any stride between them, but none within. Ids and
/// weights are row-major `[tokens, top_k]`.
template <class Device>
class Router {
  using With = Resources<typename Device::Backend::Stream>;
  using State = detail::moe::RouterState<Device>;
  using Transfer = detail::moe::Transfer;
  template <class T>
  using Input = detail::Input<T, 2>;
  template <class T>
  using Weight = detail::Accumulator<T>;

 public:
  Router() = default;
  /// Collective.
  Router(const Device& mesh, const Config& config) : state_(std::make_shared<State>(mesh, config)) {}
  Router(Router&&) noexcept = default;
  Router& operator=(Router&&) noexcept = default;

  /// Nothing in it outlasts a call, so routers can share one.
  std::int64_t workspace_bytes() const { return state().workspace_bytes; }
  /// The ids of this rank's experts, in the order of their rows.
  std::span<const int> local_experts() const { return state().geometry.own_experts; }
  /// A buffer of this many rows always suffices, as far as `Config::max_rows` does.
  std::int64_t max_rows() const { return state().geometry.max_rows; }

  /// Gives each slot a row. `weights` are read only under `Keep::heaviest`, which needs them.
  /// @throws UsageError on every rank, if any has a bad id or too little room. The mesh goes on.
  template <class Id>
  void route(View<Id, 2> ids, const With& with = {}) {
    route_into(max_rows(), ids, static_cast<const View<const void*, 2>*>(nullptr), with, [] {});
  }
  template <class Id, class Real>
  void route(View<Id, 2> ids, View<Real, 2> weights, const With& with = {}) {
    route_into(max_rows(), ids, &weights, with, [] {});
  }

  /// Routes, with the room that `rows` has, and dispatches.
  template <class T, class Id>
  void dispatch(Input<T> tokens, View<Id, 2> ids, View<T, 2> rows, const With& with = {}) {
    route_into(rows.extent(0), ids, static_cast<const View<const void*, 2>*>(nullptr), with,
               [&] { check("moe dispatch", tokens, ids.extent(0), rows, 0, true); });
    dispatch(tokens, rows, with);
  }
  template <class T, class Id, class Real>
  void dispatch(Input<T> tokens, View<Id, 2> ids, View<Real, 2> weights, View<T, 2> rows,
                const With& with = {}) {
    route_into(rows.extent(0), ids, &weights, with,
               [&] { check("moe dispatch", tokens, ids.extent(0), rows, 0, true); });
    dispatch(tokens, rows, with);
  }

  /// Copies each token to the rows of its slots, by the latest routing, and zeroes the padding. Rows past
  /// the last expert's are left alone. It may be repeated with other types and widths, for scales.
  template <class T>
  void dispatch(Input<T> tokens, View<T, 2> rows, const With& with = {}) {
    detail::is_element<T>();
    detail::Refusal refusal(state().backend);
    const auto worker = state_->begin("moe dispatch", with);
    const Transfer transfer = check_routed("moe dispatch", tokens, rows, true);
    refusal.dismiss();
    state_->dispatch(worker, transfer);
  }

  template <class... Argument>
    requires detail::HasTensor<Argument...>
  void dispatch(Argument&&...) {
    detail::refuse_tensor<Argument...>();
  }

  /// Each token becomes the sum of its slots' rows times their weights, added in slot order. Dropped slots
  /// add nothing. Weights and sums are `float`, or `double` for rows of that.
  template <class T>
  void combine(Input<T> rows, Input<Weight<T>> weights, View<T, 2> tokens, const With& with = {}) {
    sum("moe combine", rows, &weights, tokens, with);
  }

  /// Each token's gradient is the sum of its rows'.
  template <class T>
  void dispatch_backward(Input<T> row_gradient, View<T, 2> token_gradient, const With& with = {}) {
    sum("moe dispatch_backward", row_gradient, nullptr, token_gradient, with);
  }

  /// From the gradient of `combine`'s tokens, and the rows and weights that it was given. Padding rows and
  /// dropped slots get 0.
  template <class T>
  void combine_backward(Input<T> token_gradient, Input<T> rows, Input<Weight<T>> weights,
                        View<T, 2> row_gradient, View<Weight<T>, 2> weight_gradient, const With& with = {}) {
    if constexpr (is_summable<T>()) {
      using Number = Weight<T>;
      const char* const name = "moe combine_backward";
      detail::Refusal refusal(state().backend);
      const auto worker = state_->begin(name, with);
      const Transfer values = check_routed(name, token_gradient, rows, false, false);
      const Transfer gradients = check_routed(name, token_gradient, row_gradient, true, false);
      check_slots(name, "weights", weights, state_->tokens);
      check_slots(name, "weights' gradients", weight_gradient, state_->tokens);
      state_->checks(name).check_memory(
          {{"tokens' gradients", token_gradient}, {"rows", rows}, {"weights", weights}},
          {{"rows' gradients", row_gradient}, state_->workspace()});
      state_->checks(name).check_memory(
          {},
          {{"rows' gradients", row_gradient}, {"weights' gradients", weight_gradient}, state_->workspace()});
      refusal.dismiss();

      const auto numbers = [&](const auto& by_slot, int which) {
        const detail::RowArray of_slots{detail::buffer_of(by_slot).data, sizeof(Number)};
        const detail::RowArray of_rows{state_->row_numbers[which], sizeof(Number)};
        return Transfer{name,    detail::element_type<Number>, 1, of_slots, gradients.slots, 1,
                        of_rows, gradients.row_count};
      };
      state_->dispatch(worker, gradients);
      state_->dispatch(worker, numbers(weights, 0));
      const detail::WeighRows<typename detail::Standing<T>::Type> task{
          gradients.row_count,
          offsets().data() + state_->geometry.local_experts(),
          gradients.columns,
          gradients.rows,
          values.rows,
          reinterpret_cast<const Number*>(state_->row_numbers[0]),
          reinterpret_cast<Number*>(state_->row_numbers[1])};
      worker.perform(task);
      state_->template combine<Number>(worker, numbers(weight_gradient, 1), nullptr);
    }
  }

  // The latest routing. The views are of the back end's memory, and stay at one address.

  /// The rows that a buffer must have: the end of the offsets, or in the fixed form the room that there was.
  std::int64_t rows() const { return routed("Router::rows").rows; }
  /// Where each local expert's rows begin, and where the last one's padding ends.
  View<const std::int32_t, 1> offsets() const {
    return {state().tables.summary.offsets, std::ssize(local_experts()) + 1};
  }
  /// Each local expert's rows, without padding.
  View<const std::int32_t, 1> counts() const {
    return {state().tables.summary.counts, std::ssize(local_experts())};
  }
  /// Where each slot went.
  View<const Place, 2> places() const {
    const State& latest = routed("Router::places");
    return {latest.tables.places, {latest.tokens, latest.geometry.top_k}};
  }
  /// The same two on the host. The fixed form has none.
  std::span<const std::int32_t> host_offsets() const {
    return {summary().offsets, local_experts().size() + 1};
  }
  std::span<const std::int32_t> host_counts() const { return {summary().counts, local_experts().size()}; }

 private:
  template <class T>
  static constexpr bool is_summable() {
    constexpr bool valid =
        sizeof(T) >= 2 && sizeof(T) <= 8 &&
        (detail::family_of<T> == detail::Family::ieee || detail::family_of<T> == detail::Family::bfloat);
    static_assert(valid,
                  "combine and the backward passes take float, double, Half and BFloat16; only dispatch "
                  "takes any type.");
    return valid;
  }

  State& state() const { return detail::prepared_state(state_); }

  const State& routed(const char* name) const {
    if (state().tokens < 0)
      state_->checks(name).template refuse<UsageError>(
          {"there is no routing. Call route, or dispatch with ids, first."});
    return *state_;
  }

  const detail::moe::Summary& summary() const {
    if (routed("Router::host_offsets").geometry.fixed)
      state_->checks("Router::host_offsets")
          .template refuse<UsageError>(
              {"the fixed form keeps its counts on the device. Use offsets() and counts()."});
    return state_->on_host;
  }

  template <class T>
  void check_slots(const char* call, const char* name, View<T, 2> table, std::int64_t tokens) const {
    if (table.extent(0) != tokens || table.extent(1) != state_->geometry.top_k)
      state_->checks(call).template refuse<ShapeError>({"the ", name, " have shape ", detail::dims_of(table),
                                                        ", but there are ", tokens, " tokens and top_k is ",
                                                        state_->geometry.top_k, "."});
    state_->checks(call).check_flat({name, table});
    if (state_->workspace_bytes > 0)
      state_->checks(call).check_memory({{name, table}}, {state_->workspace()});
  }

  template <class A, class B>
  Transfer check(const char* call, View<A, 2> tokens, std::int64_t token_count, View<B, 2> rows,
                 std::int64_t row_count, bool writes_rows, bool writes = true) const {
    const detail::moe::Geometry& geometry = state_->geometry;
    const detail::Index columns = tokens.extent(1);
    if (tokens.extent(0) != token_count || rows.extent(1) != columns)
      state_->checks(call).template refuse<ShapeError>(
          {"the tokens have shape ", detail::dims_of(tokens), " and the rows ", detail::dims_of(rows),
           ", but the ids are of ", token_count, " tokens, and both must be equally wide."});
    if (rows.extent(0) < row_count)
      state_->checks(call).template refuse<ShapeError>(
          {"the buffer has ", rows.extent(0), " rows, but the routing needs ", row_count, ". Ask rows()."});
    if (columns > geometry.max_row_bytes / detail::Index{sizeof(A)})
      state_->checks(call).template refuse<ShapeError>({"a row has ", columns, " elements of ", sizeof(A),
                                                        " bytes, but Config::max_row_bytes is ",
                                                        geometry.max_row_bytes, "."});
    const auto rows_of = [&](const auto& view) {
      if (view.size() > 0 && (view.data() == nullptr || (columns > 1 && view.stride(1) != 1)))
        state_->checks(call).template refuse<UsageError>(
            {"a view of shape ", detail::dims_of(view),
             " is null, or the elements of its rows do not adjoin."});
      return detail::RowArray{detail::buffer_of(view).data,
                              view.size() > columns ? view.stride(0) * detail::Index{sizeof(A)} : 0};
    };
    const detail::NamedBuffer both[] = {{"tokens", tokens}, {"rows", rows}};
    if (writes)
      state_->checks(call).check_memory({both[writes_rows ? 0 : 1]},
                                        {both[writes_rows ? 1 : 0], state_->workspace()});
    return {call,           detail::element_type<A>, columns,  rows_of(tokens), token_count * geometry.top_k,
            geometry.top_k, rows_of(rows),           row_count};
  }

  template <class A, class B>
  Transfer check_routed(const char* call, View<A, 2> tokens, View<B, 2> rows, bool writes_rows,
                        bool writes = true) const {
    const State& latest = routed(call);
    return check(call, tokens, latest.tokens, rows, latest.rows, writes_rows, writes);
  }

  template <class Id, class Real, class Check>
  void route_into(std::int64_t room, View<Id, 2> ids, const View<Real, 2>* weights, const With& with,
                  const Check& check_more) {
    constexpr bool weighted = !std::is_pointer_v<Real>;
    static_assert(!weighted || std::floating_point<detail::Accumulator<std::remove_const_t<Real>>>,
                  "the weights of a routing are floating-point numbers.");
    if constexpr (detail::moe::is_id<std::remove_const_t<Id>>()) {
      const char* const name = "moe route";
      detail::Refusal refusal(state().backend);
      const auto worker = state_->begin(name, with);
      if (ids.extent(0) > state_->geometry.max_tokens)
        state_->checks(name).template refuse<ShapeError>({"there are ", ids.extent(0),
                                                          " tokens, but Config::max_tokens is ",
                                                          state_->geometry.max_tokens, "."});
      check_slots(name, "ids", ids, ids.extent(0));
      if constexpr (weighted) check_slots(name, "weights", *weights, ids.extent(0));
      if (!weighted && state_->geometry.keep == Keep::heaviest)
        state_->checks(name).template refuse<UsageError>(
            {"Keep::heaviest needs the weights. Pass them after the ids."});

      if (!state_->geometry.fixed && worker.backend.captures(worker.stream))
        state_->checks(name).template refuse<UsageError>(
            {"it reads counts on the host, so it cannot be captured "
             "in a graph. Use the fixed-capacity form."});
      check_more();
      refusal.dismiss();
      if constexpr (weighted) {
        state_->route(worker, ids.data(), weights->data(), ids.extent(0), room);
      } else {
        state_->route(worker, ids.data(), static_cast<const void*>(nullptr), ids.extent(0), room);
      }
    }
  }

  template <class T>
  void sum(const char* name, Input<T> rows, const Input<Weight<T>>* weights, View<T, 2> tokens,
           const With& with) {
    if constexpr (is_summable<T>()) {
      detail::Refusal refusal(state().backend);
      const auto worker = state_->begin(name, with);
      const Transfer transfer = check_routed(name, tokens, rows, false);
      if (weights != nullptr) {
        check_slots(name, "weights", *weights, state_->tokens);
        state_->checks(name).check_memory({{"weights", *weights}}, {{"tokens", tokens}});
      }
      refusal.dismiss();
      state_->template combine<typename detail::Standing<T>::Type>(
          worker, transfer, weights == nullptr ? nullptr : weights->data());
    }
  }

  std::shared_ptr<State> state_;
};

/// Over all ranks of `mesh`; for some of its axes, pass `mesh.submesh<axes...>()`. Collective.
template <class Device>
Router<Device> prepare_router(const Device& mesh, const Config& config) {
  return {mesh, config};
}

}  // namespace shardwright::moe
