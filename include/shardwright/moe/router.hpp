// SPDX-License-Identifier: MIT
// The router: takes tokens to their experts' ranks and the results back, forward and backward.
#pragma once

#include "shardwright/moe/router_state.hpp"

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

  template <class T>
  using Input = detail::Input<T, 2>;
  template <class T>
  using Weight = detail::Accumulator<T>;

 public:
  /// Of a started routing, of a started step that moves two arrays, of a started dispatch, and of a started
  /// sum of rows of `T`.
  using RouteRequest = typename State::RouteRequest;
  using RowsRequest = typename State::RowsRequest;
  using DispatchRequest = detail::Request<typename Device::Backend, detail::RowArithmetic<void>>;
  template <class T>
  using CombineRequest =
      detail::Request<typename Device::Backend, detail::RowArithmetic<typename detail::Standing<T>::Type>>;

  Router() = default;
  Router(Router&&) noexcept = default;
  Router& operator=(Router&&) noexcept = default;
  /// Collective.
  Router(const Device& mesh, const Config& config) : state_(std::make_shared<State>(mesh, config)) {}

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
    route_into<false>(max_rows(), ids, with, [] {});
  }
  template <class Id, class Real>
  void route(View<Id, 2> ids, View<Real, 2> weights, const With& with = {}) {
    route_into<false>(max_rows(), ids, with, [] {}, weights);
  }

  /// Routes, with the room that `rows` has, and dispatches.
  template <class T, class Id>
  void dispatch(Input<T> tokens, View<Id, 2> ids, View<T, 2> rows, const With& with = {}) {
    route_into<false>(rows.extent(0), ids, with, [&] { check_dispatch(tokens, ids.extent(0), rows, 0); });
    dispatch(tokens, rows, with);
  }
  template <class T, class Id, class Real>
  void dispatch(Input<T> tokens, View<Id, 2> ids, View<Real, 2> weights, View<T, 2> rows,
                const With& with = {}) {
    route_into<false>(
        rows.extent(0), ids, with, [&] { check_dispatch(tokens, ids.extent(0), rows, 0); }, weights);
    dispatch(tokens, rows, with);
  }

  /// Copies each token to the rows of its slots, by the latest routing, and zeroes the padding. Rows past
  /// the last expert's are left alone. It may be repeated with other types and widths, for scales.
  template <class T>
  void dispatch(Input<T> tokens, View<T, 2> rows, const With& with = {}) {
    begin_dispatch(tokens, rows, with, [&](const auto&... checked) { state_->dispatch(checked...); });
  }

  template <class... Argument>
    requires detail::HasTensor<Argument...>
  void dispatch(Argument&&...) {
    detail::refuse_tensor<Argument...>();
  }

  /// The same for tokens of any wider float, which travel as 8-bit floats. Each `Config::scale_block` columns
  /// of a token get a scale, which makes their largest magnitude the largest that the rows' type has.
  template <class Wide, class Narrow>
  void dispatch_quantized(View<Wide, 2> tokens, View<Narrow, 2> rows, View<float, 2> scales,
                          const With& with = {}) {
    quantize(tokens, rows, scales, with,
             [&](const auto& worker, const auto&... each) { (state_->dispatch(worker, each), ...); });
  }

  /// Each token becomes the sum of its slots' rows times their weights, added in slot order. Dropped slots
  /// add nothing. Weights and sums are `float`, or `double` for rows of that.
  template <class T>
  void combine(Input<T> rows, Input<Weight<T>> weights, View<T, 2> tokens, const With& with = {}) {
    sum<false>("moe combine", rows, &weights, tokens, with);
  }
  /// The same, but each sum begins with the token's row of `shared`: the output of an expert that every token
  /// goes through. It may be the very same view as `tokens`.
  template <class T>
  void combine(Input<T> rows, Input<Weight<T>> weights, Input<T> shared, View<T, 2> tokens,
               const With& with = {}) {
    sum<false>("moe combine", rows, &weights, tokens, with, &shared);
  }

  /// Each token's gradient is the sum of its rows'.
  template <class T>
  void dispatch_backward(Input<T> row_gradient, View<T, 2> token_gradient, const With& with = {}) {
    sum<false>("moe dispatch_backward", row_gradient, nullptr, token_gradient, with);
  }

  // Every step can be started. The router takes no other step until the request has ended.

  /// If one rank starts a routing, all must. The ids stay untouched until the request has ended.
  template <class Id>
  RouteRequest start_route(View<Id, 2> ids, const With& with = {}) {
    return route_into<true>(max_rows(), ids, with, [] {});
  }
  template <class Id, class Real>
  RouteRequest start_route(View<Id, 2> ids, View<Real, 2> weights, const With& with = {}) {
    return route_into<true>(max_rows(), ids, with, [] {}, weights);
  }

  template <class T>
  DispatchRequest start_dispatch(Input<T> tokens, View<T, 2> rows, const With& with = {}) {
    return begin_dispatch(tokens, rows, with, [&](const auto&... checked) {
      return state_->template start<void>(state_, checked...);
    });
  }
  template <class Wide, class Narrow>
  RowsRequest start_dispatch_quantized(View<Wide, 2> tokens, View<Narrow, 2> rows, View<float, 2> scales,
                                       const With& with = {}) {
    return quantize(tokens, rows, scales, with,
                    [&](const auto&... checked) { return state_->start_both(state_, checked...); });
  }
  template <class T>
  CombineRequest<T> start_combine(Input<T> rows, Input<Weight<T>> weights, Input<T> shared, View<T, 2> tokens,
                                  const With& with = {}) {
    return sum<true>("moe combine", rows, &weights, tokens, with, &shared);
  }
  template <class T>
  CombineRequest<T> start_combine(Input<T> rows, Input<Weight<T>> weights, View<T, 2> tokens,
                                  const With& with = {}) {
    return sum<true>("moe combine", rows, &weights, tokens, with);
  }
  template <class T>
  CombineRequest<T> start_dispatch_backward(Input<T> row_gradient, View<T, 2> token_gradient,
                                            const With& with = {}) {
    return sum<true>("moe dispatch_backward", row_gradient, nullptr, token_gradient, with);
  }

  /// From the gradient of `combine`'s tokens, and the rows and weights that it was given. Padding rows and
  /// dropped slots get 0.
  template <class T>
  void combine_backward(Input<T> token_gradient, Input<T> rows, Input<Weight<T>> weights,
                        View<T, 2> row_gradient, View<Weight<T>, 2> weight_gradient, const With& with = {}) {
    if constexpr (is_summable<T>()) {
      const detail::NamedBuffer of_weights("weights' gradients", weight_gradient);
      const auto check_more = [&](const detail::ArgumentChecks& call) {
        state_->check_slots(call, of_weights, state_->tokens);
        call.check_memory({}, {{"rows' gradients", row_gradient}, of_weights});
      };
      weigh(token_gradient, rows, weights, row_gradient, with, check_more,
            [&](const auto& worker, const auto& gradients, const auto& numbers, const auto& task) {
              state_->dispatch(worker, gradients);
              state_->dispatch(worker, numbers);
              worker.perform(task);
              state_->template run<Weight<T>>(worker, by_slot(weight_gradient, 1));
            });
    }
  }

  /// `combine_backward` in its two exchanges. The first gives the rows' gradients, and the second, which may
  /// come at any time before the next routing, the weights'.
  template <class T>
  RowsRequest start_combine_backward(Input<T> token_gradient, Input<T> rows, Input<Weight<T>> weights,
                                     View<T, 2> row_gradient, const With& with = {}) {
    if constexpr (is_summable<T>())
      return weigh(
          token_gradient, rows, weights, row_gradient, with, [](const auto&) {},
          [&](const auto&... checked) { return state_->start_both(state_, checked...); });
  }
  template <class Real>
  CombineRequest<Real> start_weights_backward(View<Real, 2> weight_gradient, const With& with = {}) {
    detail::Refusal refusal(state().backend);
    const auto worker = state_->begin("moe combine_backward", with);
    if (state_->dots != detail::element_type<Real>)
      worker.template refuse<UsageError>(
          {"the weights' gradients follow a start_combine_backward of this routing, "
           "and have the type of its weights."});
    state_->check_slots(worker, {"weights' gradients", weight_gradient}, state_->tokens);
    refusal.dismiss();
    return state_->template start<Real>(state_, worker, by_slot(weight_gradient, 1));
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
  detail::ArgumentChecks checks(const char* name) const {
    return {name, state().geometry.me, state_->geometry.ranks};
  }

  const State& routed(const char* name) const {
    state().check_routed(checks(name));
    return *state_;
  }

  const detail::moe::Summary& summary() const {
    const detail::ArgumentChecks call = checks("Router::host_offsets");
    if (routed(call.name()).geometry.fixed)
      call.refuse<UsageError>({"the fixed form keeps its counts on the device. Use offsets() and counts()."});
    return state_->on_host;
  }

  template <class T>
  auto check_dispatch(Input<T> tokens, std::int64_t token_count, View<T, 2> rows,
                      std::int64_t row_count) const {
    const detail::ArgumentChecks call = checks("moe dispatch");
    const auto transfer = state_->transfer_of(call, detail::element_type<T>, detail::buffer_of(tokens),
                                              token_count, detail::buffer_of(rows), row_count);
    call.check_memory({{"tokens", tokens}}, {{"rows", rows}, state_->workspace()});
    return transfer;
  }

  template <class A, class B>
  auto routed_transfer(const detail::ArgumentChecks& call, View<A, 2> tokens, View<B, 2> rows) const {
    state_->check_routed(call);
    return state_->transfer_of(call, detail::element_type<A>, detail::buffer_of(tokens), state_->tokens,
                               detail::buffer_of(rows), state_->rows);
  }

  /// There is one view of `weights`, or none.
  template <bool Starts, class Id, class Check, class... Real>
  auto route_into(std::int64_t room, View<Id, 2> ids, const With& with, const Check& check_more,
                  View<Real, 2>... weights) {
    static_assert((std::floating_point<detail::Accumulator<std::remove_const_t<Real>>> && ...),
                  "the weights of a routing are floating-point numbers.");
    if constexpr (detail::moe::is_id<std::remove_const_t<Id>>()) {
      detail::Refusal refusal(state().backend);
      const auto worker = state_->begin("moe route", with);
      const detail::ArgumentChecks& call = worker;
      const Config& config = state_->geometry;
      if (ids.extent(0) > config.max_tokens)
        call.refuse<ShapeError>(
            {"there are ", ids.extent(0), " tokens, but Config::max_tokens is ", config.max_tokens, "."});
      state_->check_slots(call, {"ids", ids}, ids.extent(0));
      (state_->check_slots(call, detail::NamedBuffer("weights", weights), ids.extent(0)), ...);
      if (sizeof...(Real) == 0 && config.keep == Keep::heaviest)
        call.refuse<UsageError>({"Keep::heaviest needs the weights. Pass them after the ids."});
      if (!config.fixed && worker.backend.captures(worker.stream))
        call.refuse<UsageError>(
            {"it reads counts on the host, so it cannot be captured in a graph. Use the fixed-capacity "
             "form."});
      check_more();
      refusal.dismiss();
      return state_->template route<Starts>(state_, worker, ids.data(), ids.extent(0), room,
                                            weights.data()...);
    }
  }

  /// Returns `go(worker, transfer)`.
  template <class T>
  auto begin_dispatch(Input<T> tokens, View<T, 2> rows, const With& with, const auto& go) {
    detail::is_element<T>();
    detail::Refusal refusal(state().backend);
    const auto worker = state_->begin("moe dispatch", with);
    state_->check_routed(worker);
    const auto transfer = check_dispatch(tokens, state_->tokens, rows, state_->rows);
    refusal.dismiss();
    return go(worker, transfer);
  }

  /// Returns `go(worker, values, scales)`, which are transfers of the tokens as the router has quantized
  /// them.
  template <class Wide, class Narrow>
  auto quantize(View<Wide, 2> tokens, View<Narrow, 2> rows, View<float, 2> scales, const With& with,
                const auto& go) {
    using namespace detail;
    constexpr Format wide = format_of(element_type<Wide>);
    static_assert(
        wide != Format::none && sizeof(Wide) > 1 && is_fp8(element_type<Narrow>),
        "dispatch_quantized takes tokens of float, double, Half or BFloat16, and rows of an 8-bit float.");
    Refusal refusal(state().backend);
    const auto worker = state_->begin("moe dispatch_quantized", with);
    const Index block = state_->geometry.scale_block;
    if (block == 0)
      worker.template refuse<UsageError>(
          {"Config::scale_block is 0. Set it to the columns that share a scale."});
    const View<Narrow, 2> values(reinterpret_cast<Narrow*>(state_->quantized_tokens), tokens.shape());
    const View<float, 2> own_scales(state_->token_scales,
                                    {tokens.extent(0), ceil_div(tokens.extent(1), block)});
    if (scales.extent(1) != own_scales.extent(1))
      worker.template refuse<ShapeError>({"the scales have ", scales.extent(1), " columns, but rows of ",
                                          tokens.extent(1), " have ", own_scales.extent(1), " blocks of ",
                                          block, "."});
    const auto of_values = routed_transfer(worker, values, rows);
    const auto of_scales = routed_transfer(worker, own_scales, scales);
    worker.check_memory({{"tokens", tokens}}, {{"rows", rows}, {"scales", scales}, state_->workspace()});
    refusal.dismiss();
    worker.perform(ScaleBlocks(true, make_dims(1, block), wide, buffer_of(tokens),
                               format_of(element_type<Narrow>), buffer_of(values), buffer_of(own_scales)));
    return go(worker, of_values, of_scales);
  }

  /// Between a number for each slot and one of the router's two for each row.
  template <class Real>
  detail::moe::Transfer by_slot(View<Real, 2> numbers, int which) const {
    return {detail::element_type<Real>,
            1,
            {detail::buffer_of(numbers).data, sizeof(Real)},
            numbers.size(),
            1,
            {state_->row_numbers[which], sizeof(Real)},
            state_->rows};
  }

  /// Returns `go(worker, gradients, weights, task)`. The task follows those two dispatches.
  template <class T>
  auto weigh(Input<T> token_gradient, Input<T> rows, Input<Weight<T>> weights, View<T, 2> row_gradient,
             const With& with, const auto& check_more, const auto& go) {
    using namespace detail;
    Refusal refusal(state().backend);
    const auto worker = state_->begin("moe combine_backward", with);
    const auto values = routed_transfer(worker, token_gradient, rows);
    const auto gradients = routed_transfer(worker, token_gradient, row_gradient);
    state_->check_slots(worker, {"weights", weights}, state_->tokens);
    worker.check_memory({{"tokens' gradients", token_gradient}, {"rows", rows}, {"weights", weights}},
                        {{"rows' gradients", row_gradient}, state_->workspace()});
    check_more(worker);
    refusal.dismiss();
    state_->dots = element_type<Weight<T>>;
    return go(worker, gradients, by_slot(weights, 0),
              WeighRows<typename Standing<T>::Type>{
                  gradients.row_count, offsets().data() + state_->geometry.local_experts(), gradients.columns,
                  gradients.rows, values.rows, reinterpret_cast<const Weight<T>*>(state_->row_numbers[0]),
                  reinterpret_cast<Weight<T>*>(state_->row_numbers[1])});
  }

  template <bool Starts, class T>
  auto sum(const char* name, Input<T> rows, const Input<Weight<T>>* weights, View<T, 2> tokens,
           const With& with, const Input<T>* shared = nullptr) {
    if constexpr (is_summable<T>()) {
      detail::Refusal refusal(state().backend);
      const auto worker = state_->begin(name, with);
      auto transfer = routed_transfer(worker, tokens, rows);
      worker.check_memory({{"rows", rows}}, {{"tokens", tokens}, state_->workspace()});
      if (weights != nullptr) {
        state_->check_slots(worker, {"weights", *weights}, state_->tokens);
        worker.check_memory({{"weights", *weights}}, {{"tokens", tokens}});
        transfer.weights = weights->data();
      }
      if (shared != nullptr) {
        transfer.added = routed_transfer(worker, *shared, rows).sources;
        if (!detail::is_buffer_of(*shared, detail::buffer_of(tokens)))
          worker.check_memory({{"shared expert's output", *shared}},
                              {{"tokens", tokens}, state_->workspace()});
      }
      refusal.dismiss();
      using Element = typename detail::Standing<T>::Type;
      if constexpr (Starts) {
        return state_->template start<Element>(state_, worker, transfer);
      } else {
        state_->template run<Element>(worker, transfer);
      }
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
