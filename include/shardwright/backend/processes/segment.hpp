// SPDX-License-Identifier: MIT
// Memory that the processes of one host can all map. It is a sparse file with no name, so nothing is left of
// it however they end, and it takes no room from /dev/shm, where MPI keeps its own. It needs Linux; elsewhere
// every segment is empty.
#pragma once

#include <array>
#include <atomic>
#include <cerrno>

#if defined(__linux__)
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

#include "shardwright/core/digest.hpp"
#include "shardwright/core/error.hpp"

namespace shardwright::detail::processes {

/// What another process needs to find a segment.
struct SegmentName {
  std::uint64_t machine = 0;  ///< the same for processes under one running kernel
  std::uint64_t host = 0;     ///< the same if they also have one host name, and see one another
  std::uint64_t inode = 0;
  Index bytes = 0;  ///< 0 if there is no segment
  int process = 0;
  int file = -1;
};

class Segment : Pinned {
  SegmentName name_;
  std::byte* data_ = nullptr;
  int file_ = -1;

 public:
  /// Null if it could not be made or mapped.
  std::byte* data() const { return data_; }
  const SegmentName& name() const { return name_; }
  /// False in a child of fork(), which shares the pages with the process that made them.
  bool is_own() const { return name_.process == this_process(); }

#if defined(__linux__)
  static int this_process() { return ::getpid(); }
  static Index page_bytes() { return ::sysconf(_SC_PAGESIZE); }

  /// As large as `most_bytes`, the machine's memory and the process's limits allow. It has no pages yet.
  Segment(Index most_bytes, int ranks) {
    char boot[64] = {};
    char host[256] = {};
    struct stat processes{};
    struct stat status{};
    if (std::FILE* file = std::fopen("/proc/sys/kernel/random/boot_id", "re")) {
      if (std::fgets(boot, sizeof(boot), file) == nullptr) boot[0] = '\0';
      std::fclose(file);
    }
    ::gethostname(host, sizeof(host) - 1);
    const bool visible = ::stat("/proc/self/ns/pid", &processes) == 0;
    name_.machine = digest_of(boot[0] != '\0' ? boot : host);
    name_.host = digest_of(text({boot, host, " ", processes.st_ino}));

    // A mesh's segments take half of the addresses that are left, so that later meshes find some too.
    const Index addresses = (most_mapped_bytes() - mapped_bytes_) / 2 / lesser(ranks, 256);
    const Index pages = lesser(lesser(lesser(most_bytes, addresses), limit(RLIMIT_FSIZE)) / page_bytes(),
                               ::sysconf(_SC_PHYS_PAGES));
    if (!visible || pages <= 0) return;
    file_ = ::memfd_create("shardwright", MFD_CLOEXEC);
    if (file_ < 0 || ::ftruncate(file_, pages * page_bytes()) != 0 || ::fstat(file_, &status) != 0) return;
    name_ = {name_.machine, name_.host, status.st_ino, pages * page_bytes(), this_process(), file_};
    map(file_);
    if (data_ == nullptr) name_.bytes = 0;
  }

  /// Another process's.
  explicit Segment(const SegmentName& name) : name_(name) {
    const int file = is_kept() ? ::open(path().data(), O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return;
    map(file);
    ::close(file);
  }

  ~Segment() {
    if (data_ != nullptr) ::munmap(data_, static_cast<std::size_t>(name_.bytes));
    if (data_ != nullptr) mapped_bytes_ -= name_.bytes;
    if (file_ >= 0) ::close(file_);
  }

  /// Whether the process that made it still has it.
  bool is_kept() const {
    struct stat status{};
    return ::stat(path().data(), &status) == 0 && status.st_ino == name_.inode &&
           status.st_size == name_.bytes;
  }

  /// Gives a part its pages now, so that a shortage is an answer here and not a signal later. New ones are 0.
  bool reserve(Index offset, Index bytes) const {
    constexpr Index at_once = 16 << 20;  // a signal undoes the call that it interrupts
    for (Index done = 0; done < bytes;) {
      if (::fallocate(file_, 0, offset + done, lesser(at_once, bytes - done)) == 0) {
        done += at_once;
      } else if (errno != EINTR) {
        release(offset, bytes);
        return false;
      }
    }
    return true;
  }

  void release(Index offset, Index bytes) const {
    if (is_own()) ::fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
  }

 private:
  static Index limit(decltype(RLIMIT_AS) resource) {
    rlimit limits{};
    const bool is_limited = ::getrlimit(resource, &limits) == 0 && limits.rlim_cur <= INT64_MAX;
    return is_limited ? static_cast<Index>(limits.rlim_cur) : INT64_MAX;
  }

  /// For all the segments of all the process's meshes.
  static Index most_mapped_bytes() { return lesser(Index{1} << 45, limit(RLIMIT_AS) / 4); }
  static inline std::atomic<Index> mapped_bytes_{0};

  std::array<char, 48> path() const {
    std::array<char, 48> chars{};
    std::snprintf(chars.data(), chars.size(), "/proc/%d/fd/%d", name_.process, name_.file);
    return chars;
  }

  void map(int file) {
    const auto bytes = static_cast<std::size_t>(name_.bytes);
    void* data = (mapped_bytes_ += name_.bytes) > most_mapped_bytes()
                     ? MAP_FAILED
                     : ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    if (data == MAP_FAILED) {
      mapped_bytes_ -= name_.bytes;
      return;
    }
    ::madvise(data, bytes, MADV_DONTDUMP);  // a core dump would fill the holes
    data_ = static_cast<std::byte*>(data);
  }
#else
  static int this_process() { return 0; }
  static Index page_bytes() { return 4096; }
  Segment(Index, int) {}
  explicit Segment(const SegmentName&) {}
  bool is_kept() const { return false; }
  bool reserve(Index, Index) const { return false; }
  void release(Index, Index) const {}
#endif
};

}  // namespace shardwright::detail::processes
