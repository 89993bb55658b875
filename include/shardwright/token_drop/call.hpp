// SPDX-License-Identifier: MIT
// What the calls of token dropping share: the checks of their arguments, which allocate nothing, and the
// words of their errors.
#pragma once

#include "shardwright/ops/call.hpp"
#include "shardwright/token_drop/tasks.hpp"

namespace shardwright::detail {

/// A kernel's message, after the name of its call.
struct CallMessage {
  char text[192] = {};

  constexpr CallMessage(const char* call, const char* words) { append(append(append(0, call), ": "), words); }

 private:
  constexpr int append(int end, const char* part) {
    while (*part != '\0') text[end++] = *part++;
    return end;
  }
};

/// Objects of this type are constants, so their messages outlive any kernel.
struct TokenCallName {
  const char* name;
  CallMessage outside, repeated, unordered;

  constexpr explicit TokenCallName(const char* call)
      : name(call),
        outside(call, "index {} at position {} of row {} is outside the sequence of {} tokens."),
        repeated(call, "index {} occurs twice in row {}. A token can be kept only once."),
        unordered(call,
                  "index {} of row {} is not above the one before it. The indices must ascend; token_sort "
                  "sorts them.") {}
};

/// That of a dimension of extent 1 may be anything, so it counts as 0. This also broadcasts it.
template <class T, int DimCount>
Index stride_along(const View<T, DimCount>& view, int dim) {
  return dim >= 0 && view.extent(dim) > 1 ? view.stride(dim) : 0;
}

template <class Device>
class TokenCall : public Worker<typename Device::Backend> {
 public:
  TokenCall(const TokenCallName& call, const Device& mesh, const ResourcesOf<Device>& with)
      : Worker<typename Device::Backend>(mesh.backend(), call.name, with), call_(&call) {}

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
            call_->outside.text,
            rule == IndexRule::ascending ? call_->unordered.text : call_->repeated.text};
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

 private:
  const TokenCallName* call_;
};

}  // namespace shardwright::detail
