// SPDX-License-Identifier: MIT
// Putting tokens that the caller chose back in their order.
#pragma once

#include "shardwright/token_drop/call.hpp"

namespace shardwright {
namespace detail {

inline constexpr TokenCallName sort_call{"token_sort"};

}  // namespace detail

/// Sorts each row of `indices`, of shape ([[layers,] batch,] count), in place. They lie from 0 to
/// `length - 1`, and may repeat.
template <class Device, class I, int Dims>
void token_sort(const Device& mesh, std::int64_t length, View<I, Dims> indices,
                const detail::ResourcesOf<Device>& with = {}) {
  const detail::TokenCall<Device> call(detail::sort_call, mesh, with);
  const detail::SortTokens<I> task{call.indices(indices, length, detail::IndexRule::in_range)};
  call.check_length(length);
  call.check_memory({}, {detail::NamedBuffer("indices", indices)});
  call.perform(task, indices.size());
}

}  // namespace shardwright
