// SPDX-License-Identifier: MIT
// How far a long run has come, on standard error.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>

namespace checkpoint {

inline std::string size_text(std::int64_t bytes) {
  const char* const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto size = static_cast<double>(bytes);
  int power = 0;
  for (; size >= 1024; ++power) size /= 1024;
  char text[32];
  std::snprintf(text, sizeof text, "%.*f %s", power > 0 && size < 100 ? 1 : 0, size, units[power]);
  return text;
}

/// It is silent for a second. Then it keeps one line up to date on a terminal, and elsewhere adds one now and
/// then.
class Progress {
 public:
  explicit Progress(std::int64_t total_bytes) : total_(total_bytes) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (has_open_line_) std::fputs("\r\033[K", stderr);
  }

  void add(std::int64_t bytes) {
    using namespace std::chrono_literals;
    done_ += bytes;
    const Clock::time_point now = Clock::now();
    if (now < next_) return;
    has_open_line_ = ::isatty(STDERR_FILENO) != 0;
    next_ = now + (has_open_line_ ? 200ms : 10'000ms);
    std::fprintf(stderr, has_open_line_ ? "\r%3.0f%%, %s of %s\033[K" : "%.0f%%, %s of %s\n",
                 100 * static_cast<double>(done_) / static_cast<double>(total_), size_text(done_).c_str(),
                 size_text(total_).c_str());
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::int64_t total_;
  std::int64_t done_ = 0;
  Clock::time_point next_ = Clock::now() + std::chrono::seconds(1);
  bool has_open_line_ = false;
};

}  // namespace checkpoint
