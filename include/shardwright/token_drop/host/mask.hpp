// SPDX-License-Identifier: MIT
// Picks the kept tokens' rows and columns of an attention mask.
#pragma once

#include "shardwright/kernels/host/vector.hpp"
#include "shardwright/token_drop/host/check.hpp"

namespace shardwright::detail::host {

/// `Rows` rows from query `first` on, which share the load of each key's index.
template <int Rows, class I, class Element>
void gather_mask_rows(const GatherMask<I, Element>& task, Index layer, Index sequence, Index head,
                      Index first) {
  const IndexRow<const I> tokens = task.indices.row(layer, sequence);
  const Element* from[Rows];
  Element* to[Rows];
  SHARDWRIGHT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    from[row] = task.mask_row(sequence, head, tokens[first + row]);
    to[row] = task.out_row(layer, sequence, head, first + row);
  }
  const Index from_stride = task.mask_stride[3];
  const Index to_stride = task.out_stride[4];
  for (Index key = 0, keys = task.keys; key < keys; ++key) {
    const Index column = tokens[key] * from_stride;
    SHARDWRIGHT_UNROLL
    for (int row = 0; row < Rows; ++row)
      std::memcpy(to[row] + key * to_stride, from[row] + column, sizeof(Element));
  }
}

/// The layers advance together: their ascending indices stay close, so they find the mask's rows in cache.
template <class I, class Element>
void perform(Processor processor, const GatherMask<I, Element>& task) {
  if (!follows_rule(task.indices, processor.fault)) return;
  constexpr int together = 4;
  for (Index sequence = 0; sequence < task.indices.batch; ++sequence) {
    for (Index head = 0; head < task.heads; ++head) {
      Index query = 0;
      for (; query + together <= task.queries; query += together)
        for (Index layer = 0; layer < task.indices.layers; ++layer)
          gather_mask_rows<together>(task, layer, sequence, head, query);
      for (; query < task.queries; ++query)
        for (Index layer = 0; layer < task.indices.layers; ++layer)
          gather_mask_rows<1>(task, layer, sequence, head, query);
    }
  }
}

}  // namespace shardwright::detail::host
