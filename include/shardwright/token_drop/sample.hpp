// SPDX-License-Identifier: MIT
// Choosing the tokens that each layer keeps, or putting those that the caller chose in order.
#pragma once

#include "shardwright/token_drop/mask.hpp"
#include "shardwright/token_drop/selection.hpp"

namespace shardwright {

/// A row's tokens depend only on the seed, the step, the row's number and layer, and the two lengths. So they
/// are the same on every back end, and however the batch and the layers are split over ranks and calls.
struct TokenDraw {
  std::uint64_t seed = 0;
  std::int64_t step = 0;         ///< below 2^32
  std::int64_t first_row = 0;    ///< of this call, in the global batch; rows are below 2^32
  std::int64_t first_layer = 0;  ///< layers are below 2^16
  /// If set, a number in the back end's memory that is added to `step` when the kernel runs. A captured graph
  /// draws new tokens by changing it.
  const std::int64_t* step_offset = nullptr;
};

namespace detail {

inline void check_drawn(const ArgumentChecks& checks, const char* name, Index first, Index count,
                        Index limit) {
  if (first < 0) checks.refuse<UsageError>({"the draw's ", name, " is ", first, ", but must be 0 or more."});
  if (first > limit - count)
    checks.refuse<LimitError>(
        {"the draw's ", name, " is ", first, ", but ", count, " from there on must stay below ", limit, "."});
}

template <class Device, class I, int DimCount>
SampleTokens<I> sample_task(const TokenCall<Device>& checks, const TokenDraw& draw, Index length,
                            View<I, DimCount> view) {
  const KeptIndices<I> indices = checks.indices(view, length, IndexRule::ascending);
  checks.check_count(indices.count, length);
  checks.check_length(length);
  check_drawn(checks, "step", draw.step, 1, most_drawn_steps);
  check_drawn(checks, "first_row", draw.first_row, indices.batch, most_drawn_rows);
  check_drawn(checks, "first_layer", draw.first_layer, indices.layers, most_drawn_layers);
  const View<const Index, 1> offset(draw.step_offset, DynShape<1>(draw.step_offset == nullptr ? 0 : 1));
  checks.check_memory({{"step offset", offset}}, {{"indices", view}});
  const char* const message = "TokenDraw: step {} plus its step_offset of {} must be from 0 to 2^32 - 1.";
  return {indices, draw.seed, draw.step, draw.first_row, draw.first_layer, draw.step_offset, message};
}

/// The task of a call that takes its length from a mask.
template <class Device, class T, class I, int DimCount>
SampleTokens<I> sample_task(const TokenCall<Device>& checks, const TokenDraw& draw, View<T, 4> mask,
                            View<I, DimCount> indices) {
  static_assert(DimCount == 2 || DimCount == 3, "with a mask, indices have shape ([layers,] batch, kept).");
  checks.check_memory({{"mask", mask}}, {{"indices", indices}});
  return sample_task(checks, draw, masked_length(checks, dims_of(mask), indices.extent(-2)), indices);
}

}  // namespace detail

/// Fills each row of `indices`, of shape ([[layers,] batch,] kept), with `kept` of the tokens 0 to
/// `length - 1`, in ascending order. Every subset is equally likely, and rows are independent.
template <class Device, class I, int Dims>
void sample_kept_tokens(const Device& mesh, const TokenDraw& draw, std::int64_t length, View<I, Dims> indices,
                        const detail::ResourcesOf<Device>& with = {}) {
  const detail::TokenCall call("sample_kept_tokens", mesh, with);
  call.perform(detail::sample_task(call, draw, length, indices), indices.size());
}

/// Samples for the length of `mask`, and returns a view of the mask's first `kept` rows and columns. That is
/// every layer's mask if it is purely causal; one with padding or documents needs bert_sample_tokens.
template <class Device, class T, class I, int Dims>
View<T, 4> gpt_sample_tokens(const Device& mesh, const TokenDraw& draw, View<T, 4> mask,
                             View<I, Dims> indices, const detail::ResourcesOf<Device>& with = {}) {
  const detail::TokenCall call("gpt_sample_tokens", mesh, with);
  const auto task = detail::sample_task(call, draw, mask, indices);
  call.perform(task, indices.size());
  for (const int dim : {2, 3})
    if (mask.extent(dim) == task.indices.length) mask = mask.slice(dim, 0, task.indices.count);
  return mask;
}

/// Samples for the length of `mask`, and then does gather_kept_mask.
template <class Device, class T, class I, int IndexDims, int OutDims>
void bert_sample_tokens(const Device& mesh, const TokenDraw& draw, detail::Input<T, 4> mask,
                        View<I, IndexDims> indices, View<T, OutDims> kept_mask,
                        const detail::ResourcesOf<Device>& with = {}) {
  const detail::TokenCall call("bert_sample_tokens", mesh, with);
  const auto sample = detail::sample_task(call, draw, mask, indices);
  const auto gather = detail::mask_task(call, mask, View<const I, IndexDims>(indices), kept_mask);
  call.perform(sample, indices.size());
  call.perform(gather, kept_mask.size());
}

/// Sorts each row of `indices`, of shape ([[layers,] batch,] count), in place. They lie from 0 to
/// `length - 1`, and may repeat.
template <class Device, class I, int Dims>
void token_sort(const Device& mesh, std::int64_t length, View<I, Dims> indices,
                const detail::ResourcesOf<Device>& with = {}) {
  const detail::TokenCall call("token_sort", mesh, with);
  const detail::SortTokens<I> task{call.indices(indices, length, detail::IndexRule::in_range)};
  call.check_length(length);
  call.check_memory({}, {{"indices", indices}});
  call.perform(task, indices.size());
}

}  // namespace shardwright
