// SPDX-License-Identifier: MIT
// An open file that many threads may read and write at once, and whose errors name it.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace checkpoint {

namespace fs = std::filesystem;

[[noreturn]] inline void refuse(const fs::path& path, const std::string& cause) {
  throw std::runtime_error(path.string() + ": " + cause);
}

/// With the cause that is in errno.
[[noreturn]] inline void fail_to(const char* action, const fs::path& path) {
  const std::string cause = std::generic_category().message(errno);
  refuse(path, std::string("cannot ") + action + " it: " + cause);
}

/// Returns what `work` does, and puts `path` before the words of anything that it throws.
template <class Work>
auto about(const fs::path& path, const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    refuse(path, error.what());
  }
}

class File {
 public:
  static File open(const fs::path& path) { return {path, O_RDONLY}; }
  /// Fails if anything has that name, even a link.
  static File create(const fs::path& path) { return {path, O_RDWR | O_CREAT | O_EXCL}; }

  File(File&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~File() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  void read(std::int64_t offset, std::span<std::byte> into) const {
    while (!into.empty()) {
      const ssize_t done = ::pread(descriptor_, into.data(), into.size(), offset);
      if (done < 0) fail_to("read", path_);
      if (done == 0) refuse(path_, "it ends at byte " + std::to_string(offset) + ". Did it change?");
      offset += done;
      into = into.subspan(static_cast<std::size_t>(done));
    }
  }

  void write(std::int64_t offset, std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t done = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
      if (done < 0) fail_to("write", path_);
      offset += done;
      bytes = bytes.subspan(static_cast<std::size_t>(done));
    }
  }
  void write(std::int64_t offset, const std::string& text) const {
    write(offset, std::as_bytes(std::span(text)));
  }

  /// Has the disk begin on what has been written, and does not wait.
  void start_sync() const { ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

  /// Some file systems cannot sync a folder, and say so with EINVAL.
  void sync() const {
    if (::fsync(descriptor_) != 0 && errno != EINVAL) fail_to("sync", path_);
  }

 private:
  File(const fs::path& path, int flags)
      : path_(path), descriptor_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) fail_to("open", path);
  }

  fs::path path_;
  int descriptor_;
};

}  // namespace checkpoint
