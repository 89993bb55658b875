// SPDX-License-Identifier: MIT
// Taking the kept tokens out of their sequences and putting them back, forward and backward. Indices have
// shape (batch, kept), in any order, and must be distinct within a row unless a call says otherwise.
#pragma once

#include "shardwright/ops/pad.hpp"
#include "shardwright/token_drop/call.hpp"

namespace shardwright {

/// Whether tokens have shape (batch, length, channels) or (length, batch, channels).
enum class TokenOrder { batch_first, sequence_first };

namespace detail {

/// One call's tokens, with their shapes checked.
template <TokenOrder Order, class Device, class T, class I>
class TokenMove : public TokenCall<Device> {
 public:
  TokenMove(const char* name, const Device& mesh, View<const T, 3> all, View<const I, 2> indices,
            View<const T, 3> kept, const ResourcesOf<Device>& with)
      : TokenCall<Device>(name, mesh, with), all_(all), indices_(indices), kept_(kept) {
    is_element<T>();
    if (indices.extent(0) != all.extent(batch_dim))
      this->template refuse<ShapeError>({"the indices have shape ", dims_of(indices), ", but ",
                                         batch_dim == 0 ? "batch" : "sequence", "-first tokens of shape ",
                                         dims_of(all), " need ", all.extent(batch_dim), " rows of them."});
    this->check_count(indices.extent(1), all.extent(token_dim));
    if (const Dims expected = dims_of(all).with(token_dim, indices.extent(1)); dims_of(kept) != expected)
      this->template refuse<ShapeError>({"the kept tokens have shape ", dims_of(kept),
                                         ", but tokens of shape ", dims_of(all), " and indices of shape ",
                                         dims_of(indices), " need ", expected, "."});
  }

  bool keeps_all() const { return kept_.extent(token_dim) == all_.extent(token_dim); }
  bool kept_lead_all() const {
    return is_same_view(kept_, all_.slice(token_dim, 0, kept_.extent(token_dim)));
  }

  /// Checks the memory of a call that writes all the tokens, the kept ones, or both.
  void check_writes(bool to_all, bool to_kept) const {
    const NamedBuffer all("tokens", all_), kept("kept tokens", kept_), indices("indices", indices_);
    if (to_all && to_kept) return this->check_memory({indices}, {all, kept});
    this->check_memory({indices, to_all ? kept : all}, {to_all ? all : kept});
  }

  void check_indices(IndexRule rule) const { this->perform(kept_indices(rule), kept_.size()); }

  /// Makes all the tokens a copy of `source`, unless they are the very same.
  void start_from(View<const T, 3> source, bool writes_kept) const {
    if (dims_of(source) != dims_of(all_))
      this->template refuse<ShapeError>(
          {"the output has shape ", dims_of(all_), ", but the input has ", dims_of(source), "."});
    if (is_same_view(source, all_) || all_.size() == 0) return;
    const NamedBuffer input("input", source);
    this->check_memory({input}, {{"output", all_}});
    if (writes_kept) this->check_memory({input}, {{"kept tokens", kept_}});
    check_indices(IndexRule::distinct);
    launch_box<T>(*this, input.buffer, buffer_of(all_));
  }

  template <TokenAction Action>
  void run(IndexRule rule) const {
    using Element = typename Arithmetic<T, Action == TokenAction::add ? Op::sum : Op::none>::Element;
    using Task = MoveTokens<std::remove_const_t<I>, Action, Element>;
    this->perform(Task{{kept_indices(rule), array_of(all_), array_of(kept_), all_.extent(2)}}, kept_.size());
  }

 private:
  static constexpr int batch_dim = Order == TokenOrder::batch_first ? 0 : 1;
  static constexpr int token_dim = 1 - batch_dim;

  static bool is_same_view(View<const T, 3> a, View<const T, 3> b) {
    for (int dim = 0; dim < 3; ++dim)
      if (stride_along(a, dim) != stride_along(b, dim)) return false;
    return a.data() == b.data();
  }

  static TokenArray array_of(View<const T, 3> view) {
    constexpr Index width = sizeof(T);
    if (view.size() == 0) return {};
    return {buffer_of(view).data, stride_along(view, batch_dim) * width,
            stride_along(view, token_dim) * width, stride_along(view, 2) * width};
  }

  KeptIndices<const I> kept_indices(IndexRule rule) const {
    return this->indices(indices_, all_.extent(token_dim), rule);
  }

  View<const T, 3> all_;
  View<const I, 2> indices_;
  View<const T, 3> kept_;
};

}  // namespace detail

/// kept[b, i] = tokens[b, indices[b, i]]. Indices may repeat. In place, `kept` is the slice of each
/// sequence's first tokens, and the indices must ascend.
template <TokenOrder Order = TokenOrder::batch_first, class Device, class T, class I>
void gather_kept_tokens(const Device& mesh, detail::Input<T, 3> tokens, View<I, 2> indices, View<T, 3> kept,
                        const detail::ResourcesOf<Device>& with = {}) {
  using namespace detail;
  const TokenMove<Order, Device, T, I> move("gather_kept_tokens", mesh, tokens, indices, kept, with);
  if (move.kept_lead_all()) {
    move.check_memory({{"indices", indices}}, {{"tokens", tokens}});
    return move.template run<TokenAction::compact>(IndexRule::ascending);
  }
  move.check_writes(false, true);
  move.template run<TokenAction::gather>(IndexRule::in_range);
}

/// tokens[b, indices[b, i]] = kept[b, i]. The other tokens stay.
template <TokenOrder Order = TokenOrder::batch_first, class Device, class T, class I>
void scatter_kept_tokens(const Device& mesh, detail::Input<T, 3> kept, View<I, 2> indices, View<T, 3> tokens,
                         const detail::ResourcesOf<Device>& with = {}) {
  using namespace detail;
  const TokenMove<Order, Device, T, I> move("scatter_kept_tokens", mesh, tokens, indices, kept, with);
  move.check_writes(true, false);
  move.template run<TokenAction::scatter>(IndexRule::distinct);
}

/// The same into `out`, which gets its other tokens from `tokens`.
template <TokenOrder Order = TokenOrder::batch_first, class Device, class T, class I>
void scatter_kept_tokens(const Device& mesh, detail::Input<T, 3> tokens, detail::Input<T, 3> kept,
                         View<I, 2> indices, View<T, 3> out, const detail::ResourcesOf<Device>& with = {}) {
  using namespace detail;
  const TokenMove<Order, Device, T, I> move("scatter_kept_tokens", mesh, out, indices, kept, with);
  move.check_writes(true, false);
  move.start_from(tokens, false);
  move.template run<TokenAction::scatter>(IndexRule::distinct);
}

/// The gradient of a gather's tokens: `other_gradient`, which is what their other uses contribute, with
/// `kept_gradient` added at the kept tokens.
template <TokenOrder Order = TokenOrder::batch_first, class Device, class T, class I>
void gather_kept_tokens_backward(const Device& mesh, detail::Input<T, 3> other_gradient,
                                 detail::Input<T, 3> kept_gradient, View<I, 2> indices, View<T, 3> gradient,
                                 const detail::ResourcesOf<Device>& with = {}) {
  using namespace detail;
  constexpr bool adds = can_reduce(family_of<T>, Op::sum);
  static_assert(adds, "gather_kept_tokens_backward adds gradients, so their type must be a number.");
  if constexpr (adds) {
    const TokenMove<Order, Device, T, I> move("gather_kept_tokens_backward", mesh, gradient, indices,
                                              kept_gradient, with);
    move.check_writes(true, false);
    move.start_from(other_gradient, false);
    move.template run<TokenAction::add>(IndexRule::distinct);
  }
}

/// The same in place: gradient[b, indices[b, i]] += kept_gradient[b, i].
template <TokenOrder Order = TokenOrder::batch_first, class Device, class T, class I>
void gather_kept_tokens_backward(const Device& mesh, detail::Input<T, 3> kept_gradient, View<I, 2> indices,
                                 View<T, 3> gradient, const detail::ResourcesOf<Device>& with = {}) {
  gather_kept_tokens_backward<Order>(mesh, gradient, kept_gradient, indices, gradient, with);
}

/// From the gradient of a scatter's result to those of its inputs: `kept_gradient` gets the kept tokens'
/// part, and `tokens_gradient` the rest, with zeros for the kept tokens. In place, that is `gradient` itself.
template <TokenOrder Order = TokenOrder::batch_first, class Device, class T, class I>
void scatter_kept_tokens_backward(const Device& mesh, detail::Input<T, 3> gradient, View<I, 2> indices,
                                  View<T, 3> tokens_gradient, View<T, 3> kept_gradient,
                                  const detail::ResourcesOf<Device>& with = {}) {
  using namespace detail;
  const TokenMove<Order, Device, T, I> move("scatter_kept_tokens_backward", mesh, tokens_gradient, indices,
                                            kept_gradient, with);
  move.check_writes(true, true);
  move.start_from(gradient, true);
  move.template run<TokenAction::take>(IndexRule::distinct);
}

/// Gathers into `kept`, calls `layer(kept)` to change them in place, and scatters them back. Dropped tokens
/// pass unchanged. If every token is kept it calls `layer(tokens)`, and `kept` is not touched. The indices
/// must ascend. On a GPU, `layer` enqueues its work on the call's stream.
///
/// It is its own backward pass: give it the gradient as `tokens`, and the layer's backward pass as `layer`.
template <TokenOrder Order = TokenOrder::batch_first, class Device, class T, class I,
          std::invocable<View<T, 3>> Layer>
void run_on_kept_tokens(const Device& mesh, View<I, 2> indices, View<T, 3> tokens, View<T, 3> kept,
                        Layer&& layer, const detail::ResourcesOf<Device>& with = {}) {
  using namespace detail;
  const TokenMove<Order, Device, T, I> move("run_on_kept_tokens", mesh, tokens, indices, kept, with);
  move.check_writes(true, true);
  if (move.keeps_all()) {
    move.check_indices(IndexRule::ascending);
    layer(tokens);
    return;
  }
  move.template run<TokenAction::gather>(IndexRule::ascending);
  layer(kept);
  move.template run<TokenAction::scatter>(IndexRule::ascending);
}

}  // namespace shardwright
