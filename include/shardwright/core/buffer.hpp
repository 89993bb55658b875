// SPDX-License-Identifier: MIT
// A view without its type, and whether two of them share memory.
#pragma once

#include <cstdint>

#include "shardwright/core/view.hpp"

namespace shardwright::detail {

/// Index i of one dimension lies in block `blocks()[i / length]`, at index `i % length` there. The numbers of
/// the blocks follow it in memory.
struct BlockTable {
  Index dim;
  Index loop;  ///< that runs along that dimension in a job
  Index length;
  Index block_bytes;  ///< from one block to the next

  const std::int32_t* blocks() const { return reinterpret_cast<const std::int32_t*>(this + 1); }
};

struct Buffer {
  std::byte* data = nullptr;
  Dims extents = {};
  Dims strides = {};  ///< in elements
  const BlockTable* table = nullptr;

  friend bool operator==(const Buffer&, const Buffer&) = default;
};

/// Whether a buffer may be written follows from its place in a call, so constness is dropped here.
template <class T, int DimCount>
Buffer buffer_of(const View<T, DimCount>& view) {
  Buffer buffer{const_cast<std::byte*>(reinterpret_cast<const std::byte*>(view.data())), dims_of(view), {}};
  buffer.strides = {buffer.extents.count, {1}};
  for (int dim = 0; dim < DimCount; ++dim) buffer.strides[dim] = view.stride(dim);
  return buffer;
}

/// Whether `buffer` is `buffer_of(view)`.
template <class T, int DimCount>
[[gnu::always_inline]] inline bool is_buffer_of(const View<T, DimCount>& view, const Buffer& buffer) {
  Index difference = address_of(view.data()) ^ address_of(buffer.data);
  for (int dim = 0; dim < DimCount; ++dim)
    difference |= (view.extent(dim) ^ buffer.extents[dim]) | (view.stride(dim) ^ buffer.strides[dim]);
  return difference == 0;
}

/// Whether `part` is the very memory of `whole` from index `start` of `dim` on, given that its extents fit.
inline bool is_slice_of(const Buffer& part, const Buffer& whole, int dim, Index start, Index element_bytes) {
  for (int each = 0; each < part.extents.count; ++each)
    if (part.extents[each] > 1 && part.strides[each] != whole.strides[each]) return false;
  return address_of(part.data) - address_of(whole.data) == start * whole.strides[dim] * element_bytes;
}

/// The bytes that a buffer covers, as its lowest address plus any sum of steps.
class Footprint {
 public:
  [[gnu::noinline]] Footprint(const Buffer& buffer, Index element_bytes) : lowest_(address_of(buffer.data)) {
    if (buffer.extents.product() == 0) return;
    span_ = element_bytes;
    add({1, element_bytes - 1});
    for (int dim = 0; dim < buffer.extents.count; ++dim) {
      const Index most = buffer.extents[dim] - 1;
      const Index stride =
          saturated_product(magnitude(greater(buffer.strides[dim], -INT64_MAX)), element_bytes);
      const Index reach = saturated_product(stride, most);
      if (reach > max_elements - span_)
        fail<LimitError>({"a view of shape ", buffer.extents, " with strides ", buffer.strides,
                          " is too large for 64-bit offsets: the limit is 2^62 bytes."});
      if (buffer.strides[dim] < 0) lowest_ -= reach;
      span_ += reach;
      add({stride, most});
    }
  }

  /// The addresses that it lies between.
  Index begin() const { return lowest_; }
  Index end() const { return lowest_ + span_; }

  /// Whether two indices may name the same byte. False for every slice and permutation of a dense array.
  bool overlaps_itself() const {
    Index reach = 0;
    for (int i = count_ - 1; i >= 0; --i) {
      if (steps_[i].stride <= reach) return true;
      reach += steps_[i].stride * steps_[i].most;
    }
    return false;
  }

  /// Exact, so column slices of one matrix are apart. If strides are so tangled that the search gives up, the
  /// answer is the safe one.
  bool overlaps(const Footprint& other) const {
    if (span_ == 0 || other.span_ == 0) return false;
    return begin() < other.end() && other.begin() < end() && interleaves_with(other);
  }

 private:
  /// lowest + our steps == other's highest - its steps, so the steps of both must add up to the distance.
  [[gnu::noinline]] bool interleaves_with(const Footprint& other) const {
    Footprint both = *this;
    for (int i = 0; i < other.count_; ++i) both.add(other.steps_[i]);
    int tries = 1 << 20;
    return both.adds_up(0, other.lowest_ + other.span_ - 1 - lowest_, span_ - 1 + other.span_ - 1, tries);
  }

  struct Step {
    Index stride;
    Index most;
  };

  /// Keeps the steps in falling order of stride.
  void add(Step step) {
    if (step.most == 0) return;
    int i = count_++;
    for (; i > 0 && steps_[i - 1].stride < step.stride; --i) steps_[i] = steps_[i - 1];
    steps_[i] = step;
  }

  /// Whether the steps from `first` on, which reach `reach` at most, can add up to `distance`.
  [[gnu::noinline]] bool adds_up(int first, Index distance, Index reach, int& tries) const {
    if (distance == 0 || --tries < 0) return true;
    if (first == count_ || steps_[first].stride == 0) return false;
    const Index stride = steps_[first].stride;
    Index most = 0;
    for (; first < count_ && steps_[first].stride == stride; ++first) most += steps_[first].most;
    reach -= stride * most;
    for (Index taken = lesser(most, distance / stride); taken >= 0 && distance - taken * stride <= reach;
         --taken)
      if (adds_up(first, distance - taken * stride, reach, tries)) return true;
    return false;
  }

  Index lowest_;
  Index span_ = 0;
  int count_ = 0;
  Step steps_[2 * (max_dims + 1)] = {};
};

}  // namespace shardwright::detail
