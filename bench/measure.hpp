// SPDX-License-Identifier: MIT
// The timing method that every C++ contender shares. docs/benchmarks.md describes it.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace bench {

/// Comparable between the processes of one machine.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// Writes every cache line without changing it, as if the owner had just produced the memory.
inline void rewrite(void* memory, std::size_t size) {
  auto* bytes = static_cast<volatile char*>(memory);
  for (std::size_t i = 0; i < size; i += 64) bytes[i] = bytes[i];
}

/// What a variant adds to this does not count as its time.
inline thread_local double untimed = 0;

/// Page-aligned floats, already faulted in.
class Buffer {
 public:
  explicit Buffer(long count)
      : bytes_(static_cast<std::size_t>(count) * sizeof(float)),
        data_(static_cast<float*>(std::aligned_alloc(4096, (bytes_ / 4096 + 1) * 4096)), std::free) {
    spoil();
  }

  /// Over memory that outlives it.
  Buffer(float* data, long count)
      : bytes_(static_cast<std::size_t>(count) * sizeof(float)), data_(data, [](void*) {}) {
    spoil();
  }

  float* data() const { return data_.get(); }
  std::size_t bytes() const { return bytes_; }
  void spoil() const { std::memset(data(), 0xff, bytes_); }

  void rewrite() const { bench::rewrite(data(), bytes_); }

 private:
  std::size_t bytes_;
  std::unique_ptr<float, void (*)(void*)> data_;
};

/// One way of doing a workload. A contender's time is that of its best variant.
struct Variant {
  std::string contender;
  std::string name;
  const Buffer* in;
  const Buffer* out;
  std::function<void()> run;
  std::function<bool()> is_right;
};

inline void report(const std::string& workload, const std::string& contender, const std::string& variant,
                   std::vector<double> seconds, const std::string& more = {}) {
  std::ranges::sort(seconds);
  std::printf(R"({"workload": "%s", "contender": "%s", "variant": "%s", "median_us": %.3f%s})"
              "\n",
              workload.c_str(), contender.c_str(), variant.c_str(), seconds[seconds.size() / 2] * 1e6,
              more.c_str());
  std::fflush(stdout);
}

/// One repetition: rewrite the buffers off the clock, a barrier, and one call. It lasts as long as the
/// slowest rank's call; with more than 2 ranks, which may share cores, from the first start to the last end.
/// A Team has `rank`, `size`, `barrier()` and `max(values, count)`.
template <class Team>
double time_once(Team& team, const Variant& variant) {
  variant.out->rewrite();
  variant.in->rewrite();
  team.barrier();
  untimed = 0;
  const double start = now();
  variant.run();
  const double end = now() - untimed;
  double times[] = {end - start, end, -start};
  team.max(times, 3);
  return team.size <= 2 ? times[0] : times[1] + times[2];
}

/// What a cache line's round trip between two ranks takes now. Both pass the same `ball`.
template <class Team>
long round_trip_ns(Team& team, std::atomic<unsigned>& ball) {
  constexpr unsigned trips = 300;
  team.barrier();
  const unsigned first = ball.load();
  team.barrier();
  const double start = now();
  for (unsigned next = first + static_cast<unsigned>(team.rank); next - first < 2 * trips; next += 2) {
    while (ball.load(std::memory_order_acquire) != next) continue;
    ball.store(next + 1, std::memory_order_release);
  }
  return static_cast<long>((now() - start) / trips * 1e9);
}

/// Checks every variant's result, and then lets them take turns. With a `ball` it reports the round trip
/// before and after.
template <class Team>
void measure(Team& team, const std::string& workload, const std::vector<Variant>& variants,
             std::atomic<unsigned>* ball = nullptr) {
  for (const Variant& variant : variants) {
    variant.out->spoil();
    time_once(team, variant);
    if (variant.is_right()) continue;
    std::fprintf(stderr, "wrong result: %s, %s, %s\n", workload.c_str(), variant.contender.c_str(),
                 variant.name.c_str());
    std::abort();
  }
  constexpr int turns = 3;
  constexpr double seconds_a_turn = 0.01;
  std::vector<std::vector<double>> times(variants.size());
  const auto trip = [&] { return std::to_string(round_trip_ns(team, *ball)); };
  std::string trips = ball == nullptr ? "" : R"(, "trip_ns": [)" + trip();
  for (int turn = 0; turn < turns; ++turn) {
    for (std::size_t i = 0; i < variants.size(); ++i) {
      double spent = 0;
      for (int repetition = 0; repetition < 300 && (repetition < 3 || spent < seconds_a_turn); ++repetition)
        spent += times[i].emplace_back(time_once(team, variants[i]));
    }
  }
  if (ball != nullptr) trips += ", " + trip() + "]";
  for (std::size_t i = 0; team.rank == 0 && i < variants.size(); ++i)
    report(workload, variants[i].contender, variants[i].name, times[i], trips);
}

}  // namespace bench
