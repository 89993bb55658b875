// SPDX-License-Identifier: MIT
// How threads reach global memory: 16 bytes at a time, whatever the alignment of a row.
#pragma once

#include "shardwright/core/element.hpp"
#include "shardwright/kernels/cuda/table.hpp"

namespace shardwright::detail::cuda {

template <int Bytes>
struct alignas(Bytes) Words {
  unsigned at[Bytes / 4];
};
using Vector = Words<16>;

/// What holds a unit in registers.
template <class Unit>
using Registers = std::conditional_t<(sizeof(Unit) < 4), std::uint16_t, Words<greater(sizeof(Unit), 4)>>;

// These name global memory, which spares the generic form of loads and stores. nvcc 13.0 forgets the other
// ways of saying so, or hangs on them. A kernel must not use pointers too for bytes that it writes.

template <class Unit>
__device__ __forceinline__ Unit load_global(Index address) {
  if constexpr (ComplexLike<Unit>) {
    using Real = typename Unit::value_type;
    return Unit(load_global<Real>(address), load_global<Real>(address + sizeof(Real)));
  } else {
    Registers<Unit> r;
    if constexpr (sizeof(Unit) == 1) asm volatile("ld.global.u8 %0, [%1];" : "=h"(r) : "l"(address));
    if constexpr (sizeof(Unit) == 2) asm volatile("ld.global.u16 %0, [%1];" : "=h"(r) : "l"(address));
    if constexpr (sizeof(Unit) == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(r.at[0]) : "l"(address));
    if constexpr (sizeof(Unit) == 8)
      asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(r.at[0]), "=r"(r.at[1]) : "l"(address));
    if constexpr (sizeof(Unit) == 16)
      asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r.at[0]), "=r"(r.at[1]), "=r"(r.at[2]), "=r"(r.at[3])
                   : "l"(address));
    if constexpr (sizeof(Unit) == 1) {
      __builtin_assume(r <= UINT8_MAX);
      return bits_as<Unit>(static_cast<std::uint8_t>(r));
    } else {
      return bits_as<Unit>(r);
    }
  }
}

template <class Unit>
__device__ __forceinline__ void store_global(Index address, const Unit unit) {
  if constexpr (ComplexLike<Unit>) {
    store_global(address, unit.real());
    store_global(address + sizeof(unit.real()), unit.imag());
  } else if constexpr (sizeof(Unit) == 1) {
    asm volatile("st.global.u8 [%0], %1;" : : "l"(address), "h"(std::uint16_t{bits_as<std::uint8_t>(unit)}));
  } else {
    const auto r = bits_as<Registers<Unit>>(unit);
    if constexpr (sizeof(Unit) == 2) asm volatile("st.global.u16 [%0], %1;" : : "l"(address), "h"(r));
    if constexpr (sizeof(Unit) == 4) asm volatile("st.global.u32 [%0], %1;" : : "l"(address), "r"(r.at[0]));
    if constexpr (sizeof(Unit) == 8)
      asm volatile("st.global.v2.u32 [%0], {%1, %2};" : : "l"(address), "r"(r.at[0]), "r"(r.at[1]));
    if constexpr (sizeof(Unit) == 16)
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(address), "r"(r.at[0]), "r"(r.at[1]), "r"(r.at[2]), "r"(r.at[3]));
  }
}

/// Calls `visit` with a value of so many bytes: 1, 2, 4, 8 or 16.
template <class Visit>
__device__ __forceinline__ void with_unit(Index bytes, const Visit& visit) {
  switch (bytes) {
    case 1: return visit(std::uint8_t{});
    case 2: return visit(std::uint16_t{});
    case 4: return visit(std::uint32_t{});
    case 8: return visit(std::uint64_t{});
    default: return visit(Vector{});
  }
}

/// The bytes from `shift` on, of `low` and then `high`. Registers cannot be indexed, so it selects.
template <int Bytes>
__device__ __forceinline__ Words<Bytes> shifted(Words<Bytes> low, Words<Bytes> high, unsigned shift) {
  constexpr int words = Bytes / 4;
  unsigned both[2 * words];
#pragma unroll
  for (int i = 0; i < 2 * words; ++i) both[i] = i < words ? low.at[i % words] : high.at[i % words];
#pragma unroll
  for (int step = words / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < words + step; ++i) both[i] = (shift & 4 * step) != 0 ? both[i + step] : both[i];
  }
#pragma unroll
  for (int i = 0; i < words; ++i) low.at[i] = __funnelshift_r(both[i], both[i + 1], 8 * shift);
  return low;
}

/// Loads those of a thread's `items` that it has, all before it uses any. `items` has `has(i)`, and
/// `address(i)` says where they are. If it `Shifts`, they may be misaligned alike: each is then put together
/// from the two aligned units around it, which must both be in the row.
template <bool Shifts, class Unit, int Count, class Items, class Address>
__device__ __forceinline__ void load_units(Unit (&units)[Count], const Items& items, const Address& address) {
  if constexpr (Shifts) {
    const unsigned shift = static_cast<unsigned>(address(0)) % sizeof(Unit);
    Index aligned[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) aligned[i] = address(i) - shift;
    load_units<false>(units, items, [&](int i) { return aligned[i]; });
    if (shift == 0) return;
    Unit next[Count];
    load_units<false>(next, items, [&](int i) { return aligned[i] + sizeof(Unit); });
#pragma unroll
    for (int i = 0; i < Count; ++i) units[i] = shifted(units[i], next[i], shift);
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) units[i] = items.has(i) ? load_global<Unit>(address(i)) : Unit{};
  }
}

template <class Unit, int Count, class Items, class Address>
__device__ __forceinline__ void store_units(const Unit (&units)[Count], const Items& items,
                                            const Address& address) {
#pragma unroll
  for (int i = 0; i < Count; ++i)
    if (items.has(i)) store_global(address(i), units[i]);
}

/// A thread's items in one row, each of `Lanes` elements, with those of its segment's other threads between.
template <int Lanes>
struct RowItems {
  unsigned first, end;  ///< in elements

  __device__ __forceinline__ unsigned at(int item) const { return first + item * segment_threads * Lanes; }
  __device__ __forceinline__ bool has(int item) const { return at(item) < end; }
  /// Their addresses, in a row of elements of `width` bytes.
  __device__ __forceinline__ auto in(Index row, int width) const {
    return [=, start = row + Index{first} * width](int item) {
      return start + item * segment_threads * Lanes * width;
    };
  }
};

/// What one thread does of a dense row. Neighbouring threads share a segment of the row's body, which is made
/// of the target's aligned vectors. Unless all is aligned, the body stops short of both ends, so that a
/// source can be shifted; the first and the last segment then do those edges, element by element.
template <int Lanes, int TargetWidth>
class Segment {
 public:
  /// `thread` counts from the row's first. The body is elements [begin, end).
  __device__ __forceinline__ Segment(const SegmentedRow& row, unsigned thread, unsigned begin, unsigned end)
      : row_(row), thread_(thread), begin_(begin), end_(end) {}

  /// With a body that suits sources of any alignment.
  __device__ __forceinline__ Segment(const SegmentedRow& row, Index target, unsigned thread)
      : row_(row), thread_(thread), end_(row.elements) {
    if (row.aligned) return;
    const unsigned head = -static_cast<unsigned>(target) % (Lanes * TargetWidth) / TargetWidth;
    begin_ = ::umin(head + Lanes, row.elements);
    end_ = begin_ + (::umax(row.elements - begin_, Lanes) - Lanes) / Lanes * Lanes;
  }

  __device__ __forceinline__ RowItems<Lanes> body() const {
    return {begin_ + ((thread_ - lane()) * items_in_flight + lane()) * Lanes, end_};
  }
  /// Side 0 is the row's head, and side 1 its tail.
  __device__ __forceinline__ bool has_edge(int side) const {
    return !row_.aligned && (side == 0 ? thread_ : row_.threads - 1 - thread_) < segment_threads;
  }
  __device__ __forceinline__ RowItems<1> edge(int side) const {
    return side == 0 ? RowItems<1>{lane(), begin_} : RowItems<1>{end_ + lane(), row_.elements};
  }

  template <class Visit>
  __device__ __forceinline__ void for_edges(const Visit& visit) const {
#pragma unroll 1
    for (int side = 0; side < 2; ++side)
      if (has_edge(side)) visit(edge(side));
  }

 private:
  __device__ __forceinline__ unsigned lane() const { return thread_ % segment_threads; }

  SegmentedRow row_;
  unsigned thread_;
  unsigned begin_ = 0;
  unsigned end_;
};

/// A thread's share of a row of bytes, read once for any number of targets. It holds aligned vectors of the
/// source, each with the next, and gives a target those of its vectors that begin in them.
class HeldSegment {
 public:
  /// It holds zeros if `from` is 0. It `shifts` if a target may be aligned otherwise than the source.
  __device__ __forceinline__ HeldSegment(const SegmentedRow& row, unsigned thread, Index from, bool shifts)
      : row_(row), thread_(thread), from_(from), bytes_(row.elements) {
    if (!row.aligned) {
      begin_ = -static_cast<unsigned>(from) % 16;
      bytes_ = (::umax(row.elements, begin_ + 16) - begin_ - 16) / 16 * 16;
    }
    const RowItems<16> items = readable(Segment<16, 1>(row, thread, begin_, begin_ + bytes_).body());
#pragma unroll
    for (int i = 0; i < items_in_flight; ++i) {
      if (!items.has(i)) continue;
      low_[i] = load_global<Vector>(items.in(from, 1)(i));
      if (shifts) high_[i] = load_global<Vector>(items.in(from, 1)(i) + 16);
    }
  }

  __device__ __forceinline__ void store(Index to) const {
    const unsigned shift = static_cast<unsigned>(from_ - to) % 16;
    const unsigned begin = ::umin(begin_ + shift, row_.elements);
    const Segment<16, 1> segment(row_, thread_, begin, begin + bytes_);
    const RowItems<16> items = segment.body();
    if (shift == 0) {
      store_units(low_, items, items.in(to, 1));
    } else {
      Vector vectors[items_in_flight];
#pragma unroll
      for (int i = 0; i < items_in_flight; ++i) vectors[i] = shifted(low_[i], high_[i], shift);
      store_units(vectors, items, items.in(to, 1));
    }
    segment.for_edges([&](RowItems<1> edge) {
      std::uint8_t bytes[items_in_flight];
      load_units<false>(bytes, readable(edge), edge.in(from_, 1));
      store_units(bytes, edge, edge.in(to, 1));
    });
  }

 private:
  template <int Lanes>
  __device__ __forceinline__ RowItems<Lanes> readable(RowItems<Lanes> items) const {
    return {items.first, from_ == 0 ? 0 : items.end};
  }

  SegmentedRow row_;
  unsigned thread_;
  Index from_;
  unsigned begin_ = 0;  // of the source's first whole vector
  unsigned bytes_;      // of a body
  Vector low_[items_in_flight] = {};
  Vector high_[items_in_flight] = {};
};

}  // namespace shardwright::detail::cuda
