// SPDX-License-Identifier: MIT
// Memory for planning again without allocating.
#pragma once

#include <utility>

#include "shardwright/core/error.hpp"

namespace shardwright::detail {

/// `operator new`, with a LimitError if there is no memory.
[[gnu::noinline]] inline void* allocate_or_fail(std::size_t bytes) {
#if defined(__cpp_exceptions)
  return with_memory_limit([bytes] { return ::operator new(bytes); });
#else
  if (void* const memory = ::operator new(bytes, std::nothrow)) return memory;
  fail_out_of_memory();
#endif
}

/// Hands out memory in order and takes it all back at once. Its first block is reserved when a call is
/// prepared; should that run out, it adds a block and keeps it.
class Arena : Pinned {
 public:
  static constexpr std::size_t alignment = 8;

  ~Arena() {
    while (first_ != nullptr) ::operator delete(std::exchange(first_, first_->next));
  }

  void reserve(std::size_t bytes) {
    if (first_ == nullptr) current_ = first_ = make_block(bytes);
  }

  void* take(std::size_t bytes) {
    bytes = padded(bytes);
    if (current_ == nullptr || used_ + bytes > current_->bytes) move_to_block_of(bytes);
    used_ += bytes;
    return current_->data() + (used_ - bytes);
  }

  /// Reuses the memory if it was the last to be taken, as a temporary's mostly is.
  void give_back(const void* memory, std::size_t bytes) {
    bytes = padded(bytes);
    if (bytes <= used_ && memory == current_->data() + (used_ - bytes)) used_ -= bytes;
  }

  /// @pre Nothing that was taken is still in use.
  void reset() {
    current_ = first_;
    used_ = 0;
  }

 private:
  struct Block {
    Block* next;
    std::size_t bytes;
    std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
  };

  static std::size_t padded(std::size_t bytes) { return (bytes + alignment - 1) / alignment * alignment; }
  [[gnu::noinline]] static Block* make_block(std::size_t bytes) {
    return ::new (allocate_or_fail(sizeof(Block) + bytes)) Block{nullptr, bytes};
  }

  [[gnu::noinline]] void move_to_block_of(std::size_t bytes) {
    reserve(bytes);
    while (used_ + bytes > current_->bytes) {
      if (current_->next == nullptr) current_->next = make_block(bytes + 2 * current_->bytes);
      current_ = current_->next;
      used_ = 0;
    }
  }

  Block* first_ = nullptr;
  Block* current_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace shardwright::detail
