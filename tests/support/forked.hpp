// SPDX-License-Identifier: MIT
// Ranks that are children of the test, so that they can be killed.
#pragma once

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <string>
#include <vector>

namespace testing {

using Texts = std::vector<std::string>;

/// Zeroed, and common to the processes that are forked while it lives.
template <class T>
class Shared {
 public:
  Shared() = default;
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { ::munmap(value_, sizeof(T)); }
  T& operator*() const { return *value_; }

 private:
  T* value_ =
      static_cast<T*>(::mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

/// What `work(number)` returns or throws in each of `count` forked processes; nothing if one is killed.
Texts forked(int count, const auto& work) {
  const Shared<std::array<std::array<char, 1000>, 8>> said;
  std::vector<pid_t> children;
  for (int number = 0; number < count; ++number) {
    if (children.emplace_back(::fork()) != 0) continue;
    std::string words;
    try {
      words = work(number);
    } catch (const std::exception& error) {
      words = error.what();
    }
    words.copy((*said)[static_cast<std::size_t>(number)].data(), 999);
    ::_exit(0);
  }
  Texts all;
  for (const pid_t child : children) {
    ::waitpid(child, nullptr, 0);
    all.emplace_back((*said)[all.size()].data());
  }
  return all;
}

}  // namespace testing
