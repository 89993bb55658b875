// SPDX-License-Identifier: MIT
// A block's view of its share of a Table.
#pragma once

#include "shardwright/kernels/cuda/handshake.cuh"

namespace shardwright::detail::cuda {

/// One operand's part of a plane.
struct Window {
  Index corner;
  Index column_stride;
  Index row_stride;

  __device__ __forceinline__ Index at(Index column, Index row) const {
    return corner + column * column_stride + row * row_stride;
  }
};

/// A part of one plane of a job.
class Tile {
 public:
  __device__ __forceinline__ Tile(const Index* words, Index number) : words_(words) {
    Index first = 0;
    while (number >= record().tile_end) {
      first = record().tile_end;
      words_ = words + record().next;
    }
    in_plane_ = number - first;
    if (record().depth == 2) return;
    plane_ = in_plane_ / record().plane_tiles;
    in_plane_ -= plane_ * record().plane_tiles;
  }

  __device__ __forceinline__ const Record& record() const { return *reinterpret_cast<const Record*>(words_); }
  __device__ __forceinline__ Index extent(int loop) const { return words_[record_words + loop]; }
  __device__ __forceinline__ int operands() const { return record().sources + record().targets; }
  /// Of a job of a converting kernel.
  __device__ __forceinline__ const Conversion& conversion() const {
    return *reinterpret_cast<const Conversion*>(words_ + record_words + record().depth +
                                                operands() * (1 + record().depth));
  }
  /// Its number among the tiles of its plane.
  __device__ __forceinline__ Index in_plane() const { return in_plane_; }

  /// From `row` of the plane on.
  __device__ __forceinline__ Window window(int operand, Index row) const {
    const int depth = record().depth;
    const Index* const words = words_ + record_words + depth + operand * (1 + depth);
    const Index* const stride = words + 1;
    Index corner = resolve(words[0]) + row * stride[1];
    if (depth > 2) {
      Index rest = plane_;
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
  const Index* words_;
  Index plane_ = 0;
  Index in_plane_;
};

/// Some of a thread's places in a tile. Their rows count from the tile's first.
template <int Count>
struct Items {
  unsigned column[Count];
  unsigned row[Count];
  bool present[Count];

  __device__ __forceinline__ bool has(int item) const { return present[item]; }
  __device__ __forceinline__ auto in(const Window& window) const {
    return [=, this](int item) { return window.at(column[item], row[item]); };
  }
};

/// A tile of a copy or a reduction: consecutive places of its plane, row after row, so that no thread idles
/// at the end of a row. Neighbouring threads get neighbouring places, so that their accesses coalesce.
class FlatTile : public Tile {
 public:
  __device__ __forceinline__ FlatTile(const Index* words, Index number) : Tile(words, number) {
    const unsigned size = blockDim.x * record().turns * (has_segments() ? 1 : items_in_flight);
    const Index first = in_plane() * size;
    first_row_ = first / record().places;
    first_ = static_cast<unsigned>(first - first_row_ * record().places);
    end_ = first_ + static_cast<unsigned>(lesser(extent(1) * record().places - first, size));
  }

  __device__ __forceinline__ bool has_segments() const { return record().counts == Columns::segments; }
  __device__ __forceinline__ SegmentedRow segmented_row() const {
    return {static_cast<unsigned>(extent(0)), record().places, false};
  }
  __device__ __forceinline__ Window window(int operand) const { return Tile::window(operand, first_row_); }

  /// This thread's places, from its place number `first` on.
  template <int Count>
  __device__ __forceinline__ Items<Count> items(int first) const {
    Items<Count> found;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const unsigned place = first_ + threadIdx.x + (first + i) * blockDim.x;
      found.row[i] = static_cast<unsigned>(std::uint64_t{place} * record().reciprocal >> record().shift);
      found.column[i] = place - found.row[i] * record().places;
      found.present[i] = place < end_;
    }
    return found;
  }

 private:
  Index first_row_;
  unsigned first_;
  unsigned end_;
};

}  // namespace shardwright::detail::cuda
