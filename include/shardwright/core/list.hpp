// SPDX-License-Identifier: MIT
// The planners' growable array: it works in constant expressions, and can live in an Arena.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "shardwright/core/arena.hpp"

namespace shardwright::detail {

/// All of a List that does not depend on the type of its elements, and so is compiled once.
class ListBase {
 public:
  constexpr int size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr Arena* arena() const { return arena_; }

 protected:
  /// Long lists on the heap grow faster: each copy touches new pages, and pages that stay untouched are free.
  constexpr Index grown() const {
    return size_ == 0 ? 1 : Index{size_} * (arena_ == nullptr && size_ >= 64 && size_ < 1 << 20 ? 4 : 2);
  }

  /// Room for `capacity` elements of `width` bytes, or for `grown()` if that is 0. If there are `old`
  /// elements, it takes over their bytes and frees them.
  [[gnu::noinline]] void* reallocate(void* old, std::size_t width, Index capacity) {
    if (old != nullptr || capacity != 0) return enlarge(old, width, capacity == 0 ? grown() : capacity);
    void* const first = take(width);
    capacity_ = 1;
    return first;
  }

  [[gnu::noinline]] void deallocate(void* data, std::size_t width) const noexcept {
    if (arena_ == nullptr) return ::operator delete(data);
    arena_->give_back(data, static_cast<std::size_t>(capacity_) * width);
  }

  Arena* arena_ = nullptr;
  int size_ = 0;
  int capacity_ = 0;

 private:
  void* take(std::size_t bytes) { return arena_ != nullptr ? arena_->take(bytes) : allocate_or_fail(bytes); }

  [[gnu::noinline]] void* enlarge(void* old, std::size_t width, Index capacity) {
    if (capacity > INT32_MAX / 2)
      fail<LimitError>({"a rank's plan needs more than 2^29 pieces. Use fewer or larger blocks."});
    void* const larger = take(static_cast<std::size_t>(capacity) * width);
    if (old != nullptr) {
      std::memcpy(larger, old, static_cast<std::size_t>(size_) * width);
      deallocate(old, width);
    }
    capacity_ = static_cast<int>(capacity);
    return larger;
  }
};

/// Takes its memory from `arena`, or from the heap if there is none. A copy lives where its original does.
/// An element that holds only numbers and Lists may declare a type `MovesAsBytes`, to be moved by memcpy.
template <class T>
class List : public ListBase {
 public:
  constexpr List() = default;
  constexpr explicit List(Arena* arena) { arena_ = arena; }
  constexpr List(const List& other) : List(other.arena_) {
    if (other.size_ != 0) append(other.data_, other.size_);
  }
  constexpr List(List&& other) noexcept : ListBase(other), data_(other.data_) {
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
    static_cast<ListBase&>(*this) = other;
    data_ = other.data_;
    other.data_ = nullptr;
    other.size_ = other.capacity_ = 0;
    return *this;
  }
  constexpr ~List() {
    if (data_ != nullptr) release();
  }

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

  constexpr bool operator==(const List& other) const {
    bool same = size_ == other.size_;
    for (int i = 0; same && i < size_; ++i) same = data_[i] == other.data_[i];
    return same;
  }

  constexpr T& push_back(T value) {
    if (size_ == capacity_) grow(0);
    return *std::construct_at(data_ + size_++, static_cast<T&&>(value));
  }
  constexpr void append(std::span<const T> values) {
    append(values.data(), static_cast<Index>(values.size()));
  }
  constexpr void reserve(Index capacity) {
    if (capacity > capacity_) grow(capacity);
  }
  [[gnu::noinline]] constexpr void grow_to(Index size) {
    while (size_ < size) push_back({});
  }
  constexpr void shrink_to(int size) {
    if constexpr (!std::is_trivially_destructible_v<T>)
      for (int i = size_ - 1; i >= size; --i) data_[i].~T();
    size_ = size;
  }
  constexpr void clear() { shrink_to(0); }

 private:
  [[gnu::noinline]] constexpr void append(const T* values, Index count) {
    reserve(size_ + count);
    for (Index i = 0; i < count; ++i, ++size_) std::construct_at(data_ + size_, values[i]);
  }

  // With the builtin, unlike std::is_constant_evaluated, g++ never compiles the branch that it will drop.
  // NOLINTBEGIN(bugprone-sizeof-expression, bugprone-multi-level-*): T may be a pointer
  constexpr void release() {
    if (__builtin_is_constant_evaluated() || !std::is_trivially_copyable_v<T>) return release_each();
    deallocate(data_, sizeof(T));
  }
  [[gnu::noinline]] constexpr void release_each() {
    clear();
    if (!__builtin_is_constant_evaluated()) return deallocate(data_, sizeof(T));
    std::allocator<T>().deallocate(data_, static_cast<std::size_t>(capacity_));
  }

  constexpr void grow(Index capacity) {
    static_assert(alignof(T) <= Arena::alignment);
    constexpr bool as_bytes = std::is_trivially_copyable_v<T> || requires { typename T::MovesAsBytes; };
    if (__builtin_is_constant_evaluated() || !as_bytes) return grow_each(capacity);
    data_ = static_cast<T*>(reallocate(data_, sizeof(T), capacity));
  }
  [[gnu::noinline]] constexpr void grow_each(Index capacity) {
    if (capacity == 0) capacity = grown();
    List larger(arena_);
    larger.data_ = __builtin_is_constant_evaluated()
                       ? std::allocator<T>().allocate(static_cast<std::size_t>(capacity))
                       : static_cast<T*>(larger.reallocate(nullptr, sizeof(T), capacity));
    larger.capacity_ = static_cast<int>(capacity);
    for (T& value : *this) std::construct_at(larger.data_ + larger.size_++, static_cast<T&&>(value));
    *this = static_cast<List&&>(larger);
  }
  // NOLINTEND(bugprone-sizeof-expression, bugprone-multi-level-*)

  T* data_ = nullptr;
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
    for (int i = 0; __builtin_is_constant_evaluated() && i < Count; ++i) at_[i] = T();
  }

  constexpr T& operator[](int i) { return at_[i]; }
  constexpr const T& operator[](int i) const { return at_[i]; }
  constexpr const T* begin() const { return at_; }
  constexpr const T* end() const { return at_ + Count; }

 private:
  T at_[Count];
};

}  // namespace shardwright::detail
