// SPDX-License-Identifier: MIT
// Counts this thread's calls of operator new and aligned_alloc, and the memory that it takes from a back end.
#pragma once

namespace testing {

inline thread_local long allocations = 0;

/// Leaves out calls from shared libraries, for back ends whose engines allocate for themselves.
inline bool count_only_this_program = false;

/// Set by a harness whose back end keeps a count of its own.
inline long (*device_allocations)() = nullptr;
inline long all_allocations() {
  return allocations + (device_allocations == nullptr ? 0 : device_allocations());
}

/// A test's back end stands for an engine whose own allocations are not the library's.
class Uncounted {
 public:
  Uncounted() = default;
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;
  ~Uncounted() { allocations = before_; }

 private:
  long before_ = allocations;
};

}  // namespace testing
