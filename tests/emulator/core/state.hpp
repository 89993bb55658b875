// SPDX-License-Identifier: MIT
#pragma once

#include <driver_types.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "core/limits.hpp"
#include "emulator.hpp"

namespace shardwright::emulator {

/// What all host threads share. Every entry point holds `mutex`, which guards the emulator's other globals
/// too.
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  /// Grows whenever anything makes progress, so that a waiter can tell slow from stuck.
  std::uint64_t activity = 0;
  /// Grows when a failure is taken. Work of an earlier generation counts as finished.
  std::uint64_t generation = 0;

  cudaError_t sticky_error = cudaSuccess;
  std::string failure_message;
  bool failure_expected = false;

  ThreadOrder order = ThreadOrder::ascending;
  std::chrono::milliseconds deadlock_time{30'000};
  bool connects_lazily = false;
  std::uint64_t seed = 0;
  std::minstd_rand dice;
  bool detects_races = false;
  int devices_per_node = limits::device_count;
  bool has_peer_atomics = true;
  /// Each device that has enabled access to a peer, with that peer.
  std::set<std::pair<int, int>> peer_access;
  /// Set by a kernel that waits, since the host or the time may release it with no call of CUDA's.
  bool kernel_spins = false;
  /// What %globaltimer reads. It advances only while kernels wait and nothing else moves.
  std::chrono::nanoseconds device_time{1'000'000'000};
  std::vector<int> compute_capabilities = std::vector<int>(limits::device_count, 80);
  /// By device, for those that are being profiled.
  std::map<int, Profile> profiles;
};

/// An error that a test has ordered for a later call.
class Injection {
 public:
  void arm(int successes) { successes_ = successes; }
  /// Counts one call and says whether it is the one that fails.
  bool strikes() {
    if (successes_ < 0) return false;
    return successes_-- == 0;
  }

 private:
  int successes_ = -1;
};

struct HostThread {
  int device = 0;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  bool in_host_function = false;
  Counters counters;
  Injection allocation_error;
  Injection launch_error;
};

State& state();
HostThread& this_thread();

/// A number below `count` by the seed; 0 without one.
inline unsigned draw(unsigned count) {
  return state().seed == 0 ? 0 : static_cast<unsigned>(state().dice() >> 8) % count;
}

/// Wakes the blocked host threads. Call it after anything that may let one of them go on.
void announce_change();

/// The one `T` of the process. It is never destroyed, since static destructors still call CUDA.
template <class T>
T& immortal() {
  static T* const instance = new T;
  return *instance;
}

}  // namespace shardwright::emulator
