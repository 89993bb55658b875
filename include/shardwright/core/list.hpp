// SPDX-License-Identifier: MIT
// The planners' growable array: it works in constant expressions, and can live in an Arena.
#pragma once

#include <memory>
#include <span>
#include <utility>

#include "shardwright/core/arena.hpp"
#include "shardwright/core/error.hpp"

namespace shardwright::detail {

/// Takes its memory from `arena`, or from the heap if there is none. A copy lives where its original does.
template <class T>
class List {
 public:
  constexpr List() = default;
  constexpr explicit List(Arena* arena) : arena_(arena) {}
  constexpr List(const List& other) : arena_(other.arena_) { append(other.all()); }
  constexpr List(List&& other) noexcept
      : data_(other.data_), arena_(other.arena_), size_(other.size_), capacity_(other.capacity_) {
    other.data_ = nullptr;
    other.size_ = other.capacity_ = 0;
  }
  constexpr List& operator=(const List& other) {
    if (this != &other) *this = List(other);
    return *this;
  }
  constexpr List& operator=(List&& other) noexcept {
    if (this == &other) return *this;
    if (data_ != nullptr) release();
    data_ = std::exchange(other.data_, nullptr);
    arena_ = other.arena_;
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, 0);
    return *this;
  }
  constexpr ~List() {
    if (data_ != nullptr) release();
  }

  constexpr int size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr Arena* arena() const { return arena_; }

  constexpr T& operator[](int i) { return data_[i]; }
  constexpr const T& operator[](int i) const { return data_[i]; }
  constexpr T& back() { return data_[size_ - 1]; }
  constexpr const T& back() const { return data_[size_ - 1]; }
  constexpr T* begin() { return data_; }
  constexpr T* end() { return data_ + size_; }
  constexpr const T* begin() const { return data_; }
  constexpr const T* end() const { return data_ + size_; }

  constexpr std::span<const T> part(int first, int count) const {
    return {data_ + first, static_cast<std::size_t>(count)};
  }
  constexpr std::span<const T> all() const { return part(0, size_); }

  constexpr T& push_back(T value) {
    if (size_ == capacity_) grow(size_ == 0 ? 1 : Index{2} * size_);
    return *std::construct_at(data_ + size_++, static_cast<T&&>(value));
  }
  constexpr void append(std::span<const T> values) {
    reserve(size_ + static_cast<Index>(values.size()));
    for (const T& value : values) push_back(value);
  }
  constexpr void reserve(Index capacity) {
    if (capacity > capacity_) grow(capacity);
  }
  constexpr void shrink_to(int size) {
    if constexpr (!std::is_trivially_destructible_v<T>)
      for (int i = size_ - 1; i >= size; --i) data_[i].~T();
    size_ = size;
  }
  constexpr void clear() { shrink_to(0); }

 private:
  [[gnu::noinline]] constexpr void release() {
    clear();
    const auto capacity = static_cast<std::size_t>(capacity_);
    if (arena_ != nullptr) {
      arena_->give_back(data_, capacity * sizeof(T));
    } else {
      std::allocator<T>().deallocate(data_, capacity);
    }
  }

  [[gnu::noinline]] constexpr void grow(Index capacity) {
    static_assert(alignof(T) <= Arena::alignment);
    if (capacity > INT32_MAX / 2)
      fail<LimitError>({"a rank's plan needs more than 2^29 pieces. Use fewer or larger blocks."});
    const auto count = static_cast<std::size_t>(capacity);
    T* larger = arena_ != nullptr ? static_cast<T*>(arena_->take(count * sizeof(T)))
                                  : std::allocator<T>().allocate(count);
    const int size = size_;
    for (int i = 0; i < size; ++i) std::construct_at(larger + i, static_cast<T&&>(data_[i]));
    if (data_ != nullptr) release();
    data_ = larger;
    size_ = size;
    capacity_ = static_cast<int>(capacity);
  }

  T* data_ = nullptr;
  Arena* arena_ = nullptr;
  int size_ = 0;
  int capacity_ = 0;
};

/// An array of things that hold Lists. In constant expressions, g++ 12 copies a plain array member bit for
/// bit, and nvcc 13 destroys only its first element.
template <class T, int Count>
class Several {
 public:
  constexpr Several() = default;
  constexpr Several(const Several& other) {
    for (int i = 0; i < Count; ++i) at_[i] = other.at_[i];
  }
  constexpr Several(Several&& other) noexcept {
    for (int i = 0; i < Count; ++i) at_[i] = std::move(other.at_[i]);
  }
  constexpr Several& operator=(const Several&) = default;
  constexpr ~Several() {
    for (int i = 0; std::is_constant_evaluated() && i < Count; ++i) at_[i] = T();
  }

  constexpr T& operator[](int i) { return at_[i]; }
  constexpr const T& operator[](int i) const { return at_[i]; }
  constexpr const T* begin() const { return at_; }
  constexpr const T* end() const { return at_ + Count; }

 private:
  T at_[Count];
};

}  // namespace shardwright::detail
