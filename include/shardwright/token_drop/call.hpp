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

struct NamedBuffer {
  const char* name;
  Buffer buffer;
  Index width;

  template <class T, int DimCount>
  NamedBuffer(const char* words, const View<T, DimCount>& view)
      : name(words), buffer(buffer_of(view)), width(sizeof(T)) {}

  Footprint footprint() const { return {buffer, width}; }
};

/// That of a dimension of extent 1 may be anything, so it counts as 0. This also broadcasts it.
template <class T, int DimCount>
Index stride_along(const View<T, DimCount>& view, int dim) {
  return dim >= 0 && view.extent(dim) > 1 ? view.stride(dim) : 0;
}

template <class Device>
using ResourcesOf = Resources<typename Device::Backend::Stream>;

class TokenChecks {
 public:
  TokenChecks(const TokenCallName& call, int rank, int ranks) : call_(&call), rank_(rank), ranks_(ranks) {}

  template <class E>
  [[noreturn]] void refuse(std::initializer_list<Word> words) const {
    fail<E>({call_->name, ", rank ", rank_, " of ", ranks_, ": ", text(words)});
  }

  /// An output that is also read is listed once, as an output.
  [[gnu::noinline]] void check_memory(std::initializer_list<NamedBuffer> inputs,
                                      std::initializer_list<NamedBuffer> outputs) const {
    for (const auto& list : {inputs, outputs})
      for (const NamedBuffer& named : list)
        if (named.buffer.data == nullptr && named.buffer.extents.product() > 0)
          refuse<UsageError>({"the view of the ", named.name, " has a null pointer."});
    for (const NamedBuffer& output : outputs) {
      const Footprint written = output.footprint();
      if (written.overlaps_itself())
        refuse<UsageError>({"the strides ", output.buffer.strides, " of the ", output.name,
                            " put two elements in one place."});
      for (const auto& list : {inputs, outputs})
        for (const NamedBuffer& other : list)
          if (&other != &output && written.overlaps(other.footprint()))
            refuse<UsageError>(
                {"the ", output.name, " and the ", other.name, " overlap. Give each memory of its own."});
    }
  }

  /// The last dimension of `view` is a row; before it may come the batch, and before that the layers.
  template <class I, int DimCount>
  KeptIndices<I> indices(const View<I, DimCount>& view, Index length, IndexRule rule) const {
    static_assert(std::signed_integral<I> && (sizeof(I) == 4 || sizeof(I) == 8),
                  "the indices of tokens are std::int32_t or std::int64_t.");
    static_assert(DimCount >= 1 && DimCount <= 3,
                  "the indices of tokens have shape (kept), (batch, kept) or (layers, batch, kept).");
    if (length < 0) refuse<ShapeError>({"the sequence length is ", length, ", but must be 0 or more."});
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
    if (kept > length) refuse<ShapeError>({"cannot keep ", kept, " tokens of a sequence of ", length, "."});
  }

  /// For the kernels that hold a token in 32 bits.
  void check_length(Index length) const {
    if (length > INT32_MAX)
      refuse<LimitError>({"a sequence of ", length, " tokens is too long: the limit is 2^31 - 1."});
  }

 private:
  const TokenCallName* call_;
  int rank_;
  int ranks_;
};

template <class Device>
class TokenCall : public TokenChecks {
 public:
  const typename Device::Backend& backend;
  typename Device::Backend::Stream stream;

  TokenCall(const TokenCallName& call, const Device& mesh, const ResourcesOf<Device>& with)
      : TokenChecks(call, mesh.rank(), mesh.size()),
        backend(mesh.backend()),
        stream(with.stream.value_or(backend.default_stream())) {}

  /// Does nothing if there are no `elements` to work on.
  template <class Task>
  void perform(const Task& task, Index elements) const {
    if (elements > 0) backend.perform(task, stream);
  }
};

}  // namespace shardwright::detail
