// SPDX-License-Identifier: MIT
// The tasks of token dropping. `I` is the type of an index.
#pragma once

#include "shardwright/core/reduction.hpp"
#include "shardwright/core/task.hpp"

namespace shardwright::detail {

template <class I>
struct IndexRow {
  I* data;
  Index stride;

  SHARDWRIGHT_HOST_DEVICE I& operator[](Index position) const { return data[position * stride]; }
};

/// What a call asks of each row of indices. Each rule includes the one before it.
enum class IndexRule { in_range, distinct, ascending };

/// `count` tokens out of `length`, for each layer and row of the batch. As a task it checks the rule.
template <class I>
struct KeptIndices {
  I* data;
  Index layers, batch, count;
  Index layer_stride, batch_stride, stride;  ///< in elements
  Index length;
  IndexRule rule;
  const char* call;
  // A GPU's faults point to the host's literals.
  const char* outside_message = "index {} at position {} of row {} is outside the sequence of {} tokens.";
  const char* rule_message = rule == IndexRule::distinct
                                 ? "index {} occurs twice in row {}. A token can be kept only once."
                                 : "index {} of row {} is not above the one before it. The indices must "
                                   "ascend; token_sort sorts them.";

  SHARDWRIGHT_HOST_DEVICE Index rows() const { return layers * batch; }
  SHARDWRIGHT_HOST_DEVICE IndexRow<I> row(Index layer, Index sequence) const {
    return {data + layer * layer_stride + sequence * batch_stride, stride};
  }
  SHARDWRIGHT_HOST_DEVICE IndexRow<I> row(Index number) const { return row(number / batch, number % batch); }
  SHARDWRIGHT_HOST_DEVICE bool has(Index token) const {
    return static_cast<std::uint64_t>(token) < static_cast<std::uint64_t>(length);
  }
  SHARDWRIGHT_HOST_DEVICE void report_outside(Fault* fault, Index number, Index position) const {
    report(fault, outside_message, row(number)[position], position, number, length, call);
  }
  SHARDWRIGHT_HOST_DEVICE void report_rule(Fault* fault, Index number, Index token) const {
    report(fault, rule_message, token, number, 0, 0, call);
  }
};

/// Fills each row with a uniform subset, in ascending order.
template <class I>
struct SampleTokens {
  KeptIndices<I> indices;
  std::uint64_t seed;
  Index step, first_row, first_layer;
  const Index* step_offset;  ///< may be null
  const char* step_message;  ///< takes the step and its offset
  int most_tosses = 64;      ///< of one attempt; see Selection
};

template <class I>
struct SortTokens : KeptIndices<I> {};

/// Tokens by row of the batch, position and channel. Strides are in bytes.
struct TokenArray {
  std::byte* data;
  Index batch_stride, token_stride, channel_stride;

  SHARDWRIGHT_HOST_DEVICE std::byte* at(Index sequence, Index token, Index channel = 0) const {
    return data + sequence * batch_stride + token * token_stride + channel * channel_stride;
  }
};

enum class TokenAction {
  gather,
  compact,  ///< a gather onto the first tokens of its own source
  take,     ///< a gather that leaves zeros behind
  scatter,
  add,  ///< a scatter that adds
};

/// Token `i` of `kept` goes with token `indices[i]` of `all`.
template <class I>
struct TokenPairs {
  KeptIndices<const I> indices;
  TokenArray all, kept;
  Index channels;

  bool is_dense(Index width) const {
    return channels == 1 || (all.channel_stride == width && kept.channel_stride == width);
  }
};

/// `Element` is that of an Arithmetic.
template <class I, TokenAction Action, class Element>
struct MoveTokens : TokenPairs<I> {};

/// out[layer, row, head, i, j] = mask[row, head, indices[i], indices[j]]. Strides are in elements, and the
/// mask's are 0 where it is broadcast.
template <class I, class Element>
struct GatherMask {
  KeptIndices<const I> indices;
  const Element* mask;
  Element* out;
  Index heads = 0, queries = 0, keys = 0;  ///< of `out`
  Index mask_stride[4] = {};
  Index out_stride[5] = {};

  SHARDWRIGHT_HOST_DEVICE const Element* mask_row(Index sequence, Index head, Index token) const {
    return mask + sequence * mask_stride[0] + head * mask_stride[1] + token * mask_stride[2];
  }
  SHARDWRIGHT_HOST_DEVICE Element* out_row(Index layer, Index sequence, Index head, Index query) const {
    return out + layer * out_stride[0] + sequence * out_stride[1] + head * out_stride[2] +
           query * out_stride[3];
  }
};

}  // namespace shardwright::detail
