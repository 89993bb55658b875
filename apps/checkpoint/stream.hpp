// SPDX-License-Identifier: MIT
// The tensors' bytes in one file, and their checksum.
#pragma once

#include <xxhash.h>

#include <atomic>
#include <cstdio>
#include <memory>
#include <optional>
#include <vector>

#include "file.hpp"

namespace checkpoint {

/// A signal handler sets this, and the next read or write then throws.
inline std::atomic<bool> interrupted{false};

/// Of a manifest, followed by one rank's tensors.
class Checksum {
 public:
  static constexpr std::size_t digits = 16;

  explicit Checksum(const std::string& manifest) {
    if (!state_) throw std::bad_alloc();
    XXH3_64bits_reset(state_.get());
    add(std::as_bytes(std::span(manifest)));
  }
  void add(std::span<const std::byte> bytes) { XXH3_64bits_update(state_.get(), bytes.data(), bytes.size()); }
  std::string text() const {
    char hex[digits + 1];
    std::snprintf(hex, sizeof hex, "%016llx",
                  static_cast<unsigned long long>(XXH3_64bits_digest(state_.get())));
    return hex;
  }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(), XXH3_freeState};
};

/// Offsets count from the end of the header.
class Stream {
 public:
  Stream(const File& file, std::int64_t data_start, std::optional<Checksum> checksum = {})
      : file_(&file), data_start_(data_start), checksum_(std::move(checksum)) {}

  void read(std::int64_t offset, std::span<std::byte> into) {
    file_->read(data_start_ + offset, into);
    has_passed(offset, into);
  }
  void write(std::int64_t offset, std::span<const std::byte> bytes) {
    file_->write(data_start_ + offset, bytes);
    has_passed(offset, bytes);
    unsynced_ += std::ssize(bytes);
    if (unsynced_ < sync_every_bytes) return;
    file_->start_sync();
    unsynced_ = 0;
  }

  /// Of the first `bytes`. It reads again those that did not pass in order. @pre It has a checksum.
  std::string checksum(std::int64_t bytes) {
    std::vector<std::byte> buffer;
    while (summed_ < bytes) {
      buffer.resize(static_cast<std::size_t>(std::min<std::int64_t>(bytes - summed_, 256 << 10)));
      read(summed_, buffer);
    }
    return checksum_ ? checksum_->text() : "";
  }

 private:
  /// The disk then works while the rest is copied, and the final sync has little left.
  static constexpr std::int64_t sync_every_bytes = 2 << 20;

  void has_passed(std::int64_t offset, std::span<const std::byte> bytes) {
    if (interrupted) throw std::runtime_error("interrupted");
    if (offset != summed_) return;
    if (checksum_) checksum_->add(bytes);
    summed_ += std::ssize(bytes);
  }

  const File* file_;
  std::int64_t data_start_;
  std::optional<Checksum> checksum_;
  std::int64_t summed_ = 0;
  std::int64_t unsynced_ = 0;
};

}  // namespace checkpoint
