// SPDX-License-Identifier: MIT
// TSan sees a race only if both sides use the same address. So where ranks are threads, all that map one file
// get one mapping of it. The linker sends mmap and munmap here. For one translation unit of a program.
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

namespace testing {

struct Mapping {
  void* address = nullptr;
  int users = 0;
};
inline std::mutex mappings_mutex;
inline std::map<ino_t, Mapping> mappings;

}  // namespace testing

// NOLINTBEGIN(misc-definitions-in-headers)
extern "C" {

void* __real_mmap(void*, std::size_t, int, int, int, off_t);
int __real_munmap(void*, std::size_t);

void* __wrap_mmap(void* hint, std::size_t bytes, int protection, int flags, int file, off_t offset) {
  struct stat status{};
  if (::fstat(file, &status) != 0) return __real_mmap(hint, bytes, protection, flags, file, offset);
  const std::lock_guard lock(testing::mappings_mutex);
  testing::Mapping& mapping = testing::mappings[status.st_ino];
  if (mapping.users++ == 0) mapping.address = __real_mmap(hint, bytes, protection, flags, file, offset);
  return mapping.address;
}

void* __wrap_mmap64(void* hint, std::size_t bytes, int protection, int flags, int file, off_t offset) {
  return __wrap_mmap(hint, bytes, protection, flags, file, offset);
}

int __wrap_munmap(void* address, std::size_t bytes) {
  const std::lock_guard lock(testing::mappings_mutex);
  for (auto& [inode, mapping] : testing::mappings) {
    if (mapping.address != address) continue;
    if (--mapping.users > 0) return 0;
    testing::mappings.erase(ino_t{inode});
    break;
  }
  return __real_munmap(address, bytes);
}
}
// NOLINTEND(misc-definitions-in-headers)
