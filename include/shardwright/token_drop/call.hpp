// SPDX-License-Identifier: MIT
// What the calls of token dropping share: the checks of their arguments, which allocate nothing.
#pragma once

#include "shardwright/ops/call.hpp"
#include "shardwright/token_drop/tasks.hpp"

namespace shardwright::detail {

/// That of a dimension of extent 1 may be anything, so it counts as 0. This also broadcasts it.
template <class T, int DimCount>
Index stride_along(const View<T, DimCount>& view, int dim) {
  return dim >= 0 && view.extent(dim) > 1 ? view.stride(dim) : 0;
}

template <class Device>
class TokenCall : public Worker<typename Device::Backend> {
 public:
  TokenCall(const char* name, const Device& mesh, const ResourcesOf<Device>& with)
      : Worker<typename Device::Backend>(mesh.backend(), name, with) {}

  /// Does nothing if there are no `elements` to work on.
  void perform(const auto& task, Index elements) const {
    if (elements > 0) this->backend.perform(task, this->stream);
  }

  /// The last dimension of `view` is a row; before it may come the batch, and before that the layers.
  template <class I, int DimCount>
  KeptIndices<I> indices(const View<I, DimCount>& view, Index length, IndexRule rule) const {
    static_assert(std::signed_integral<I> && (sizeof(I) == 4 || sizeof(I) == 8),
                  "the indices of tokens are std::int32_t or std::int64_t.");
    static_assert(DimCount >= 1 && DimCount <= 3,
                  "the indices of tokens have shape (kept), (batch, kept) or (layers, batch, kept).");
    if (length < 0)
      this->template refuse<ShapeError>({"the sequence length is ", length, ", but must be 0 or more."});
    constexpr int last = DimCount - 1;
    return {view.data(),
            DimCount > 2 ? view.extent(0) : 1,
            DimCount > 1 ? view.extent(last - 1) : 1,
            view.extent(last),
            stride_along(view, last - 2),
            stride_along(view, last - 1),
            stride_along(view, last),
            length,
            rule,
            this->name()};
  }

  void check_count(Index kept, Index length) const {
    if (kept > length)
      this->template refuse<ShapeError>({"cannot keep ", kept, " tokens of a sequence of ", length, "."});
  }

  /// For the kernels that hold a token in 32 bits.
  void check_length(Index length) const {
    if (length > INT32_MAX)
      this->template refuse<LimitError>(
          {"a sequence of ", length, " tokens is too long: the limit is 2^31 - 1."});
  }
};

}  // namespace shardwright::detail
