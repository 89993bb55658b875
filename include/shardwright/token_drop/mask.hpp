// SPDX-License-Identifier: MIT
// The attention mask of the kept tokens.
#pragma once

#include "shardwright/ops/collectives.hpp"
#include "shardwright/token_drop/call.hpp"

namespace shardwright {
namespace detail {

/// The length of the sequences that a mask is for.
inline Index masked_length(const ArgumentChecks& checks, const Dims& mask, Index batch) {
  const Index length = mask[2] == 1 ? mask[3] : mask[2];
  if ((mask[0] != batch && mask[0] != 1) || (mask[3] != length && mask[3] != 1))
    checks.refuse<ShapeError>({"the mask has shape ", mask, ", but must have (", batch,
                               " or 1, heads, length or 1, length or 1)."});
  return length;
}

/// Where the mask is broadcast, the output may be too, except along the batch: each row has its own tokens.
inline void check_kept_mask(const ArgumentChecks& checks, const Dims& mask, const Dims& indices,
                            const Dims& out, Index length) {
  const int heads = out.count - 3;
  Dims expected = indices;
  expected.count = out.count;
  expected[heads] = mask[1] == 1 ? out[heads] : mask[1];
  for (const int side : {1, 2}) {
    const bool broadcast = mask[1 + side] != length && out[heads + side] == 1;
    expected[heads + side] = broadcast ? 1 : indices[heads];
  }
  if (out != expected)
    checks.refuse<ShapeError>({"the kept mask has shape ", out, ", but a mask of shape ", mask,
                               " and indices of shape ", indices, " need ", expected, "."});
}

template <class Device, class T, class I, int IndexDims, int OutDims>
auto mask_task(const TokenCall<Device>& checks, View<const T, 4> mask, View<const I, IndexDims> indices,
               View<T, OutDims> out) {
  is_element<T>();
  static_assert((IndexDims == 2 || IndexDims == 3) && OutDims == IndexDims + 2,
                "indices of shape ([layers,] batch, kept) need a kept mask of shape ([layers,] batch, heads, "
                "kept, kept).");
  const Index length = masked_length(checks, dims_of(mask), indices.extent(-2));
  checks.check_count(indices.extent(-1), length);
  check_kept_mask(checks, dims_of(mask), dims_of(indices), dims_of(out), length);
  checks.check_memory({{"mask", mask}, {"indices", indices}}, {{"kept mask", out}});

  using Element = Bytes<sizeof(T), alignof(T)>;
  GatherMask<I, Element> task{checks.indices(indices, length, IndexRule::in_range),
                              reinterpret_cast<const Element*>(mask.data()),
                              reinterpret_cast<Element*>(out.data())};
  task.heads = out.extent(-3);
  task.queries = out.extent(-2);
  task.keys = out.extent(-1);
  for (int dim = 0; dim < 4; ++dim) task.mask_stride[dim] = stride_along(mask, dim);
  for (int dim = 0; dim < 5; ++dim) task.out_stride[dim] = stride_along(out, dim + OutDims - 5);
  return task;
}

}  // namespace detail

/// kept_mask[l, b, h, i, j] = mask[b, h, indices[l, b, i], indices[l, b, j]]; `indices` and `kept_mask` may
/// both leave out the layers. Any extent of the mask may be 1, which broadcasts it. The kept mask's may then
/// be 1 too, except for the batch.
template <class Device, class T, class I, int IndexDims, int OutDims>
void gather_kept_mask(const Device& mesh, detail::Input<T, 4> mask, View<I, IndexDims> indices,
                      View<T, OutDims> kept_mask, const detail::ResourcesOf<Device>& with = {}) {
  const detail::TokenCall call("gather_kept_mask", mesh, with);
  call.perform(detail::mask_task(call, mask, View<const I, IndexDims>(indices), kept_mask), kept_mask.size());
}

}  // namespace shardwright
