// SPDX-License-Identifier: MIT
// The kernel that transposes. A tile goes through shared memory, so that both its reads and its writes
// coalesce. Its columns are neighbours in the target, and its rows in the source.
#pragma once

#include "shardwright/kernels/cuda/launch.cuh"
#include "shardwright/kernels/cuda/tile.cuh"

namespace shardwright::detail::cuda {

template <class Unit>
class TransposedTile {
 public:
  __device__ __forceinline__ TransposedTile(const Tile& tile, Vector* shared) : tile_(tile), shared_(shared) {
    const Index band = tile.in_plane() / tile.record().places;
    first_column_ =
        static_cast<unsigned>(tile.in_plane() - band * tile.record().places) * columns * tile.record().turns;
    first_row_ = band * rows;
    rows_ = static_cast<unsigned>(lesser(tile.extent(1) - first_row_, rows));
  }

  __device__ __forceinline__ void copy() {
    const auto end =
        static_cast<unsigned>(lesser(tile_.extent(0), first_column_ + columns * tile_.record().turns));
    if (tile_.record().counts == Columns::vectors && (end | rows_) % lanes == 0) {
      take_turns<true>(end);
    } else {
      take_turns<false>(end);
    }
  }

 private:
  static constexpr unsigned width = sizeof(Unit);
  static constexpr unsigned lanes = 16 / width;
  static constexpr unsigned columns = transposed_columns(width);
  static constexpr unsigned rows = transposed_rows(width);
  /// What a lane writes to shared memory at once: so many neighbouring columns of one row.
  using Word = std::conditional_t<width == 8, std::uint64_t, unsigned>;
  static constexpr unsigned word_columns = sizeof(Word) / width;

  template <bool ByVectors>
  __device__ __forceinline__ void take_turns(unsigned end) {
    const Window source = tile_.window(0, first_row_);
#pragma unroll 1
    for (; first_column_ < end; first_column_ += columns) {
      columns_ = ::umin(end - first_column_, columns);
      __syncthreads();
      ByVectors ? load_vectors(this_turn(source)) : load_elements(this_turn(source));
      __syncthreads();
#pragma unroll 1
      for (int operand = 1; operand < tile_.operands(); ++operand) {
        const Window target = this_turn(tile_.window(operand, first_row_));
        ByVectors ? store_vectors(target) : store_elements(target);
      }
    }
  }

  __device__ __forceinline__ Window this_turn(Window window) const {
    window.corner += first_column_ * window.column_stride;
    return window;
  }

  // With vectors, shared memory has the target's rows. Eight lanes write rows that are `lanes` apart, so
  // those rows have their vectors in eight different orders, which puts the lanes in different banks.

  __device__ __forceinline__ Vector& staged_vector(unsigned row, unsigned vector) const {
    return shared_[row * (columns / lanes) + (vector ^ row / lanes % 8)];
  }

  /// Element `lane` of each of `word_columns` vectors.
  __device__ __forceinline__ static Word word_of(const Vector* vectors, int lane) {
    const auto word = [&](int vector) { return vectors[vector].at[lane * width / 4]; };
    const unsigned halves = lane % 2 == 0 ? 0x5410 : 0x7632;
    if constexpr (width == 8) {
      return word(0) | std::uint64_t{vectors[0].at[2 * lane + 1]} << 32;
    } else if constexpr (width == 4) {
      return word(0);
    } else if constexpr (width == 2) {
      return __byte_perm(word(0), word(1), halves);
    } else {
      const unsigned bytes = lane % 4 < 2 ? 0x5140 : 0x7362;
      return __byte_perm(__byte_perm(word(0), word(1), bytes), __byte_perm(word(2), word(3), bytes), halves);
    }
  }

  __device__ __forceinline__ void load_vectors(const Window& source) const {
    constexpr unsigned eights = rows / lanes / 8;  // of vectors, along a row of the source
    constexpr unsigned word_step = most_threads / 8 / eights;
    const unsigned warp = threadIdx.x / 32;
    const unsigned row = (threadIdx.x % 8 + warp % eights * 8) * lanes;
    const unsigned first_word = threadIdx.x % 32 / 8 + warp / eights * 4;
    if (row >= rows_) return;
    const Index first = source.corner + first_word * word_columns * source.column_stride + row * width;
    Vector vectors[items_in_flight] = {};
#pragma unroll
    for (int i = 0; i < items_in_flight; ++i) {
      const unsigned ahead = i / word_columns * word_step * word_columns + i % word_columns;
      if (first_word * word_columns + ahead < columns_)
        vectors[i] = load_global<Vector>(first + ahead * source.column_stride);
    }
#pragma unroll
    for (int i = 0; i < items_in_flight; i += word_columns) {
      constexpr unsigned words = 16 / sizeof(Word);
      const unsigned word = first_word + i / word_columns * word_step;
      Word* const to = reinterpret_cast<Word*>(&staged_vector(row, word / words)) + word % words;
#pragma unroll
      for (int lane = 0; lane < lanes; ++lane) to[lane * columns / word_columns] = word_of(vectors + i, lane);
    }
  }

  __device__ __forceinline__ void store_vectors(const Window& target) const {
    constexpr unsigned across = columns / lanes;
    const unsigned vector = threadIdx.x % across;
    if (vector * lanes >= columns_) return;
#pragma unroll
    for (int i = 0; i < items_in_flight; ++i)
      if (const unsigned row = threadIdx.x / across + i * (most_threads / across); row < rows_)
        store_global(target.corner + row * target.row_stride + vector * 16, staged_vector(row, vector));
  }

  // With single elements, shared memory has the source's rows, each padded to an odd number of words.

  __device__ __forceinline__ Unit& staged(unsigned column, unsigned row) const {
    return reinterpret_cast<Unit*>(shared_)[column * (rows + word_columns) + row];
  }

  /// Moves `count` of at most `Most` elements. If it is all of them, many are read before one is written.
  template <unsigned Most, class Read, class Write>
  __device__ __forceinline__ static void move(unsigned count, const Read& read, const Write& write) {
    constexpr unsigned together = Most < 32 ? Most : 32;
    if (count < Most) {
#pragma unroll 2
      for (unsigned i = 0; i < count; ++i) write(i, read(i));
      return;
    }
#pragma unroll 1
    for (unsigned first = 0; first < Most; first += together) {
      Unit units[together];
#pragma unroll
      for (unsigned i = 0; i < together; ++i) units[i] = read(first + i);
#pragma unroll
      for (unsigned i = 0; i < together; ++i) write(first + i, units[i]);
    }
  }

  __device__ __forceinline__ void load_elements(const Window& source) const {
    constexpr unsigned step = most_threads / rows;
    const unsigned row = threadIdx.x % rows;
    const unsigned column = threadIdx.x / rows;
    if (row >= rows_) return;
    const Index stride = step * source.column_stride;
    Index next = source.at(column, 0) + row * width - stride;
    Unit* const to = &staged(column, row);
    move<columns / step>(
        (columns_ + step - 1 - column) / step, [&](unsigned) { return load_global<Unit>(next += stride); },
        [&](unsigned i, Unit unit) { to[static_cast<int>(i) * int{step * (rows + word_columns)}] = unit; });
  }

  __device__ __forceinline__ void store_elements(const Window& target) const {
    constexpr unsigned step = most_threads / columns;
    const unsigned column = threadIdx.x % columns;
    const unsigned row = threadIdx.x / columns;
    if (column >= columns_) return;
    const Index stride = step * target.row_stride;
    Index next = target.at(0, row) + column * width - stride;
    const Unit* const from = &staged(column, row);
    move<rows / step>((rows_ + step - 1 - row) / step,
                      [&](unsigned i) { return from[static_cast<int>(i) * int{step}]; },
                      [&](unsigned, Unit unit) { store_global(next += stride, unit); });
  }

  const Tile& tile_;
  Vector* shared_;
  Index first_row_;
  unsigned first_column_;  // of this turn
  unsigned columns_ = 0;
  unsigned rows_;
};

/// One kernel for all widths would spill.
template <class Unit, int Words>
__global__ void __launch_bounds__(most_threads, 4)
    transpose_kernel(const __grid_constant__ Table<Words> table, Fault*,
                     const __grid_constant__ Handshake call) {
  __shared__ Vector shared[(transposed_tile_bytes + 512) / 16];
  for (Index number = enter(call) ? blockIdx.x : table.tiles; number < table.tiles; number += gridDim.x) {
    const Tile tile(table.word, number);
    TransposedTile<Unit>(tile, shared).copy();
  }
  leave(call);
}

}  // namespace shardwright::detail::cuda
