// SPDX-License-Identifier: MIT
// The calls that move arrays. Collectives and messages take flat memory, whose sizes Python has checked.
#pragma once

#include <shardwright/ops/reshard/list.hpp>

#include "array.hpp"
#include "group.hpp"

namespace shardwright::python {

enum class Pattern { all_reduce, all_gather, reduce_scatter, broadcast, reduce, gather, scatter };

using Limit = std::optional<detail::Timeout>;
using Started = std::unique_ptr<Request::State>;

struct Flat {
  const Element& element;
  std::byte* input;
  std::byte* output;
};

/// `count` is that of the larger side.
Started start_collective(const Device& mesh, Pattern pattern, detail::Op op, int root, const Flat& arrays,
                         Index count, Limit limit);
Started start_all_to_all(const Device& mesh, const Flat& arrays, std::span<const Index> sent,
                         std::span<const Index> received, Limit limit);
Started start_barrier(const Device& mesh, Limit limit);

/// Messages with the same tag from one rank to another match in order. A receive may name more bytes than
/// come, and -1 for any sender.
Started start_message(const Device& mesh, bool incoming, int peer, int tag, std::byte* data, Index bytes,
                      Limit limit);

class Reshard : detail::Pinned {
 public:
  /// Collective.
  Reshard(std::shared_ptr<Group> group, const ReshardList& list);
  ~Reshard();

  void run(const std::vector<DynView>& inputs, const std::vector<DynView>& outputs);

 private:
  struct State;
  std::shared_ptr<Group> group_;
  std::unique_ptr<State> state_;
};

/// What each of the first `most_ranks` ranks would send and receive.
std::string explain(const ReshardList& list, int ranks, int most_ranks);

}  // namespace shardwright::python
