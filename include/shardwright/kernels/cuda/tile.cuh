// SPDX-License-Identifier: MIT
// A block's view of its share of a Table.
#pragma once

#include "shardwright/kernels/cuda/table.hpp"

namespace shardwright::detail::cuda {

/// One operand's part of a tile.
struct Window {
  Index corner;
  Index column_stride;
  Index row_stride;

  /// It says that the address is global memory, which spares the generic form of loads and stores.
  template <class Unit>
  __device__ __forceinline__ Unit& at(int column, int row) const {
    return *static_cast<Unit*>(__cvta_global_to_generic(corner + column * column_stride + row * row_stride));
  }
};

/// A rectangle of a job's two innermost loops, at one position of its outer loops.
class Tile {
 public:
  __device__ __forceinline__ Tile(const Index* words, Index number) : record_(words) {
    Index first = 0;
    while (number >= header().tile_end) {
      first = header().tile_end;
      record_ = words + header().next;
    }
    number -= first;
    shift_ = get(&Record::column_shift);
    const int row_shift = get(&Record::row_shift);
    const Index across = ((extent(0) - 1) >> shift_) + 1;
    const Index down = ((extent(1) - 1) >> row_shift) + 1;
    const Index band = number / across;
    outer_ = band / down;
    first_column_ = (number - band * across) << shift_;
    first_row_ = (band - outer_ * down) << row_shift;
    columns_ = static_cast<int>(lesser(extent(0) - first_column_, Index{1} << shift_));
    rows_ = static_cast<int>(lesser(extent(1) - first_row_, Index{1} << row_shift));
  }

  __device__ __forceinline__ int get(Index Record::* word) const { return static_cast<int>(header().*word); }
  __device__ __forceinline__ bool is(Combine combine) const {
    return get(&Record::combine) == static_cast<int>(combine);
  }
  __device__ __forceinline__ int operands() const { return get(&Record::sources) + get(&Record::targets); }

  /// Neighbouring threads get neighbouring columns, so that their accesses coalesce.
  __device__ __forceinline__ int column(int item) const { return position(item) & ((1 << shift_) - 1); }
  __device__ __forceinline__ int row(int item) const { return position(item) >> shift_; }
  __device__ __forceinline__ bool has(int at_column, int at_row) const {
    return at_column < columns_ && at_row < rows_;
  }
  __device__ __forceinline__ bool has(int item) const { return has(column(item), row(item)); }

  __device__ __forceinline__ Window window(int operand) const {
    const int depth = get(&Record::depth);
    const Index* const words = record_ + record_words + depth + operand * (1 + depth);
    const Index* const stride = words + 1;
    Index corner = words[0] + first_column_ * stride[0] + first_row_ * stride[1];
    if (depth > 2) {
      Index rest = outer_;
#pragma unroll 1
      for (int loop = 2; loop < depth - 1; ++loop) {
        const Index above = rest / extent(loop);
        corner += (rest - above * extent(loop)) * stride[loop];
        rest = above;
      }
      corner += rest * stride[depth - 1];
    }
    return {corner, stride[0], stride[1]};
  }

 private:
  __device__ __forceinline__ const Record& header() const {
    return *reinterpret_cast<const Record*>(record_);
  }
  __device__ __forceinline__ Index extent(int loop) const { return record_[record_words + loop]; }
  __device__ __forceinline__ static int position(int item) {
    return static_cast<int>(threadIdx.x + item * blockDim.x);
  }

  const Index* record_;
  Index outer_;
  Index first_column_;
  Index first_row_;
  int columns_;
  int rows_;
  int shift_;
};

}  // namespace shardwright::detail::cuda
