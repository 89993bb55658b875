// SPDX-License-Identifier: MIT
// Running a layer on the kept tokens only.
#pragma once

#include "shardwright/token_drop/move.hpp"

namespace shardwright {
namespace detail {

inline constexpr TokenCallName layer_call{"run_on_kept_tokens"};

}  // namespace detail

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
  const TokenMoveOf<Order, Device, T, I> move(layer_call, mesh, tokens, indices, kept, with);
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
