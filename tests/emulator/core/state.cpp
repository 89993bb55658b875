// SPDX-License-Identifier: MIT
#include "core/state.hpp"

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "races/shadow.hpp"

namespace shardwright::emulator {
namespace {

[[noreturn]] void reject_environment(const char* rule) {
  std::fprintf(stderr, "emulator: %s\n", rule);
  std::_Exit(EXIT_FAILURE);
}

/// Near seeds would otherwise begin alike.
std::minstd_rand dice_for(std::uint64_t seed) {
  std::seed_seq sequence{seed, seed >> 32};
  return std::minstd_rand(sequence);
}

struct ConfiguredState : State {
  ConfiguredState() {
    if (const char* value = std::getenv("SHARDWRIGHT_EMULATOR_ORDER")) {
      if (std::string_view(value) == "descending") {
        order = ThreadOrder::descending;
      } else if (std::string_view(value) != "ascending") {
        reject_environment("SHARDWRIGHT_EMULATOR_ORDER must be ascending or descending");
      }
    }
    if (const char* value = std::getenv("SHARDWRIGHT_EMULATOR_CONNECT")) {
      connects_lazily = std::string_view(value) == "lazy";
      if (!connects_lazily && std::string_view(value) != "eager")
        reject_environment("SHARDWRIGHT_EMULATOR_CONNECT must be eager or lazy");
    }
    if (const char* value = std::getenv("SHARDWRIGHT_EMULATOR_RACES")) {
      detects_races = std::string_view(value) == "detect";
      if (!detects_races && std::string_view(value) != "ignore")
        reject_environment("SHARDWRIGHT_EMULATOR_RACES must be detect or ignore");
    }
    if (const char* value = std::getenv("SHARDWRIGHT_EMULATOR_SEED")) {
      char* end = nullptr;
      seed = std::strtoull(value, &end, 10);
      if (*end != '\0') reject_environment("SHARDWRIGHT_EMULATOR_SEED must be a number");
      dice = dice_for(seed);
    }
    if (const char* value = std::getenv("SHARDWRIGHT_EMULATOR_DEADLOCK_MS")) {
      char* end = nullptr;
      deadlock_time = std::chrono::milliseconds(std::strtol(value, &end, 10));
      if (*end != '\0' || deadlock_time.count() <= 0) {
        reject_environment("SHARDWRIGHT_EMULATOR_DEADLOCK_MS must be a positive number of milliseconds");
      }
    }
  }
};

}  // namespace

State& state() { return immortal<ConfiguredState>(); }

HostThread& this_thread() {
  thread_local HostThread thread;
  return thread;
}

void announce_change() {
  ++state().activity;
  state().changed.notify_all();
}

Counters counters() { return this_thread().counters; }
void reset_counters() { this_thread().counters = {}; }
void fail_next_allocation(int successes) { this_thread().allocation_error.arm(successes); }
void fail_next_launch(int successes) { this_thread().launch_error.arm(successes); }

ThreadOrder thread_order() {
  const std::lock_guard lock(state().mutex);
  return state().order;
}

void set_thread_order(ThreadOrder order) {
  const std::lock_guard lock(state().mutex);
  state().order = order;
}

std::uint64_t seed() {
  const std::lock_guard lock(state().mutex);
  return state().seed;
}

void set_seed(std::uint64_t seed) {
  const std::lock_guard lock(state().mutex);
  state().seed = seed;
  state().dice = dice_for(seed);
}

bool detects_races() {
  const std::lock_guard lock(state().mutex);
  return state().detects_races;
}

void set_detects_races(bool detects) {
  const std::lock_guard lock(state().mutex);
  state().detects_races = detects;
  forget_accesses();
}

void set_nodes(int devices_per_node, bool has_atomics) {
  const std::lock_guard lock(state().mutex);
  state().devices_per_node = devices_per_node;
  state().has_peer_atomics = has_atomics;
}

std::chrono::milliseconds deadlock_time() {
  const std::lock_guard lock(state().mutex);
  return state().deadlock_time;
}

void set_deadlock_time(std::chrono::milliseconds time) {
  const std::lock_guard lock(state().mutex);
  state().deadlock_time = time;
}

void set_compute_capability(int capability, int device) {
  const std::lock_guard lock(state().mutex);
  for (int each = 0; each < limits::device_count; ++each) {
    if (device < 0 || device == each) state().compute_capabilities.at(each) = capability;
  }
}

bool connects_lazily() {
  const std::lock_guard lock(state().mutex);
  return state().connects_lazily;
}

void set_connects_lazily(bool lazily) {
  const std::lock_guard lock(state().mutex);
  state().connects_lazily = lazily;
}

void start_profile() {
  const std::lock_guard lock(state().mutex);
  state().profiles[this_thread().device] = {};
}

Profile stop_profile() {
  const std::lock_guard lock(state().mutex);
  const Profile profile = state().profiles[this_thread().device];
  state().profiles.erase(this_thread().device);
  return profile;
}

}  // namespace shardwright::emulator
