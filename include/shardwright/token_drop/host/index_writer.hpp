// SPDX-License-Identifier: MIT
// From a set of tokens, as bits, to its ascending indices.
#pragma once

#include "shardwright/kernels/host/vector.hpp"
#include "shardwright/token_drop/tasks.hpp"

namespace shardwright::detail::host {

/// For each byte, where its ones are and how many it has.
struct OnesOfBytes {
  alignas(32) std::uint32_t place[256][8] = {};
  std::uint8_t count[256] = {};

  constexpr OnesOfBytes() {
    for (unsigned byte = 0; byte < 256; ++byte)
      for (unsigned bit = 0; bit < 8; ++bit)
        if ((byte >> bit & 1U) != 0) place[byte][count[byte]++] = bit;
  }
};
inline constexpr OnesOfBytes ones_of_bytes;

/// Each byte stores eight indices, whatever its count, so there is no branch to mispredict. They go through a
/// buffer, which has room for the surplus.
template <class I>
class IndexWriter : Pinned {
 public:
  explicit IndexWriter(IndexRow<I> row) : row_(row) {}
  ~IndexWriter() { flush(); }

  /// Tokens `first` to `first + 63`.
  template <Index PartBytes = 16>
  [[gnu::always_inline]] void add(std::uint64_t bits, Index first) {
    if (bits == 0) return;
    using Part = typename VectorOf<std::uint32_t, PartBytes>::Type;
    constexpr unsigned lanes = sizeof(Part) / sizeof(std::uint32_t);
    const Part base = Part{} + static_cast<std::uint32_t>(first);
    std::uint32_t* end = buffer_ + held_;
    SHARDWRIGHT_UNROLL
    for (unsigned shift = 0; shift < 64; shift += 8) {
      const std::uint64_t byte = bits >> shift & 0xffU;
      SHARDWRIGHT_UNROLL
      for (unsigned lane = 0; lane < 8; lane += lanes) {
        Part places;
        std::memcpy(&places, ones_of_bytes.place[byte] + lane, sizeof(Part));
        places += base + shift;
        std::memcpy(end + lane, &places, sizeof(Part));
      }
      end += ones_of_bytes.count[byte];
    }
    held_ = end - buffer_;
    if (held_ > capacity - 64) flush();
  }

 private:
  static constexpr Index capacity = 1024;

  void flush() {
    if (sizeof(I) == sizeof(buffer_[0]) && row_.stride == 1) {
      std::memcpy(row_.data + written_, buffer_, static_cast<std::size_t>(held_) * sizeof(I));
    } else {
      for (Index i = 0; i < held_; ++i) row_[written_ + i] = static_cast<I>(buffer_[i]);
    }
    written_ += held_;
    held_ = 0;
  }

  IndexRow<I> row_;
  Index written_ = 0;
  Index held_ = 0;
  std::uint32_t buffer_[capacity];
};

}  // namespace shardwright::detail::host
