// SPDX-License-Identifier: MIT
// The checks of one rank's arguments, for every kind of call. None of them needs a peer, or allocates.
#pragma once

#include <optional>
#include <span>

#include "shardwright/comm/device_mesh.hpp"

namespace shardwright {

/// What a single call may bring: `call(in, out, {.workspace = scratch, .stream = stream})`.
template <class Stream>
struct Resources {
  /// At least `workspace_bytes()`, aligned to 16, in the back end's memory. If empty, the call's own.
  std::span<std::byte> workspace = {};
  /// If unset, the mesh's. Host back ends have no streams.
  std::optional<Stream> stream = {};
  /// If unset, the `Options::timeout` that the call was prepared with.
  std::optional<std::chrono::milliseconds> timeout = {};
};

namespace detail {

template <class Device>
using ResourcesOf = Resources<typename Device::Backend::Stream>;

inline constexpr Index workspace_alignment = 16;

struct NamedBuffer {
  const char* name;
  Buffer buffer;
  Index width;

  NamedBuffer(const char* words, const Buffer& memory, Index element_bytes)
      : name(words), buffer(memory), width(element_bytes) {}
  template <class T, int DimCount>
  NamedBuffer(const char* words, const View<T, DimCount>& view)
      : NamedBuffer(words, buffer_of(view), sizeof(T)) {}

  static NamedBuffer workspace(std::byte* data, Index bytes) {
    return {"workspace", {data, make_dims(bytes), make_dims(1)}, 1};
  }
};

class ArgumentChecks {
 public:
  /// The call is known by its name, or by a signature that outlives this.
  ArgumentChecks(const char* call, int rank, int ranks) : name_(call), rank_(rank), ranks_(ranks) {}
  ArgumentChecks(const Signature* call, int rank, int ranks) : signature_(call), rank_(rank), ranks_(ranks) {}

  template <class E>
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(std::initializer_list<Word> words) const {
    fail<E>({signature_ != nullptr ? to_text(*signature_) : name_, ", rank ", rank_, " of ", ranks_, ": ",
             text(words)});
  }

  const char* name() const { return name_; }

  [[gnu::noinline]] void check_extents(const char* name, const Buffer& buffer, const Dims& expected) const {
    if (buffer.extents != expected)
      refuse<ShapeError>({"the ", name, " has shape ", buffer.extents, ", but this rank's part has shape ",
                          expected, ". Size it with local_shape."});
  }

  /// Tables of ids, weights and counts are read as flat arrays.
  void check_flat(const NamedBuffer& table) const {
    const Buffer& buffer = table.buffer;
    const Index size = buffer.extents.product();
    Index dense = 1;
    for (int dim = buffer.extents.count - 1; dim >= 0 && size > 0; dense *= buffer.extents[dim--])
      if (buffer.data == nullptr || (buffer.extents[dim] > 1 && buffer.strides[dim] != dense))
        refuse<UsageError>({"the ", table.name,
                            " must be row-major without gaps, and not null. Their strides are ",
                            buffer.strides, "."});
    if (size >= INT32_MAX)
      refuse<LimitError>({"there are ", size, " ", table.name, "; the limit is 2^31 - 2."});
  }

  /// Checks a buffer by itself.
  [[gnu::noinline]] Footprint footprint_of(const NamedBuffer& named, bool written) const {
    const Buffer& buffer = named.buffer;
    if (buffer.data == nullptr && buffer.extents.product() > 0)
      refuse<UsageError>({"the view of the ", named.name, " has a null pointer."});
    const Footprint footprint(buffer, named.width);
    if (written && footprint.overlaps_itself())
      refuse<UsageError>(
          {"the strides ", buffer.strides, " of the ", named.name, " put two elements in one place."});
    return footprint;
  }
  [[gnu::noinline]] void check_apart(const char* name, const Footprint& one, const char* other_name,
                                     const Footprint& other) const {
    if (one.overlaps(other))
      refuse<UsageError>({"the ", name, " and the ", other_name, " overlap. Give each memory of its own."});
  }

  /// For a few buffers. An output that is also read is listed once, as an output.
  [[gnu::noinline]] void check_memory(std::initializer_list<NamedBuffer> inputs,
                                      std::initializer_list<NamedBuffer> outputs) const {
    for (const NamedBuffer& output : outputs) {
      const Footprint written = footprint_of(output, true);
      if (written.begin() == written.end() && &output != outputs.begin()) continue;
      for (const NamedBuffer& input : inputs)
        check_apart(output.name, written, input.name, footprint_of(input, false));
      for (const NamedBuffer* earlier = outputs.begin(); earlier != &output; ++earlier)
        check_apart(earlier->name, footprint_of(*earlier, false), output.name, written);
    }
  }

  /// The caller's workspace if there is one, or else the call's `own`.
  std::byte* choose_workspace(std::span<std::byte> given, std::byte* own, Index bytes) const {
    if (bytes == 0) return nullptr;
    if (given.data() == nullptr && own != nullptr) return own;
    if (static_cast<Index>(given.size()) < bytes || address_of(given.data()) % workspace_alignment != 0)
      refuse<UsageError>({"the call needs ", bytes, " bytes of workspace, aligned to ", workspace_alignment,
                          ", and was given ", given.size(), ". Ask workspace_bytes()."});
    return given.data();
  }

  std::chrono::milliseconds choose_timeout(const std::optional<std::chrono::milliseconds>& given,
                                           std::chrono::milliseconds own) const {
    if (given && given->count() <= 0) refuse<UsageError>({"a call's timeout must be above 0."});
    return given.value_or(own);
  }

 protected:
  /// For a call whose group is not the caller's mesh.
  void name_rank(int rank, int ranks) {
    rank_ = rank;
    ranks_ = ranks;
  }

 private:
  const char* name_ = "";
  const Signature* signature_ = nullptr;
  int rank_;
  int ranks_;
};

/// A call that runs tasks: its checks, its back end, and its stream and deadline.
template <class BackendType>
struct Worker : ArgumentChecks {
  using With = Resources<typename BackendType::Stream>;

  const BackendType& backend;
  typename BackendType::Stream stream;
  std::chrono::milliseconds timeout = {};

  /// For a call that never waits, and so has no use for a timeout.
  Worker(const BackendType& group, const char* name, const With& with)
      : ArgumentChecks(name, group.rank(), group.size()),
        backend(group),
        stream(with.stream.value_or(group.default_stream())) {}
  Worker(const BackendType& group, const char* name, const With& with, std::chrono::milliseconds own_timeout)
      : Worker(group, name, with) {
    timeout = choose_timeout(with.timeout, own_timeout);
  }

  With resources() const { return {{}, stream, timeout}; }
  void perform(const auto& task) const { backend.perform(task, stream); }
  template <class Step>
  void each(Index count, const Step& step) const {
    if (count > 0) perform(EachItem<Step>{count, step});
  }
  /// In order.
  void fuse(Progress* progress, const auto&... tasks) const {
    perform(OneLaunch<decltype(sequence_of(tasks...))>{progress, sequence_of(tasks...)});
  }
  /// Waits for the stream.
  template <class T>
  void download(T* to, const T* from, Index count) const {
    if (count > 0)
      backend.download_after(stream, timeout, reinterpret_cast<std::byte*>(to),
                             reinterpret_cast<const std::byte*>(from), count * Index{sizeof(T)});
  }
};

}  // namespace detail
}  // namespace shardwright
