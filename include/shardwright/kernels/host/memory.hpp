// SPDX-License-Identifier: MIT
// Host memory that the library owns.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "shardwright/core/error.hpp"
#include "shardwright/kernels/host/vector.hpp"

namespace shardwright::detail::host {

struct Free {
  void operator()(void* data) const { std::free(data); }
};

/// Aligned to a cache line at least. Large blocks ask for huge pages, which makes first touches much cheaper.
class Memory {
 public:
  Memory() = default;
  [[gnu::noinline]] Memory(Index bytes, Index alignment, bool zeroed) {
    if (bytes == 0) return;
    constexpr Index huge_page = 2 << 20;
    alignment = greater(alignment, bytes >= 2 * huge_page ? huge_page : line_bytes);
    const auto size = static_cast<std::size_t>(round_up(bytes, alignment));
    data_.reset(static_cast<std::byte*>(std::aligned_alloc(static_cast<std::size_t>(alignment), size)));
    if (data_ == nullptr) fail<LimitError>({"out of memory: ", bytes, " bytes could not be allocated."});
#if defined(MADV_HUGEPAGE)
    if (alignment == huge_page) ::madvise(data_.get(), size, MADV_HUGEPAGE);
#endif
    if (zeroed) std::memset(data_.get(), 0, static_cast<std::size_t>(bytes));
  }

  std::byte* data() const { return data_.get(); }
  static bool is_first_choice() { return true; }

 private:
  std::unique_ptr<std::byte, Free> data_;
};

}  // namespace shardwright::detail::host
