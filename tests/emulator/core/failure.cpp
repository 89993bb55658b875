// SPDX-License-Identifier: MIT
#include "core/failure.hpp"

#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "core/state.hpp"
#include "races/shadow.hpp"

namespace shardwright::emulator {
namespace {

constexpr int unclaimed_failure_status = 70;

// Runs after the program's own static destructors, so it also sees what they caused.
__attribute__((destructor)) void fail_process_if_unclaimed() {
  const std::string message = failure();
  if (message.empty()) return;
  std::fprintf(stderr, "emulator: no test claimed this failure: %s\n", message.c_str());
  std::fflush(nullptr);
  std::_Exit(unclaimed_failure_status);
}

}  // namespace

void record(const Failure& failure) {
  State& shared = state();
  if (shared.sticky_error != cudaSuccess) return;
  shared.sticky_error = failure.code;
  shared.failure_message = failure.what();
  if (!std::exchange(shared.failure_expected, false)) std::fprintf(stderr, "emulator: %s\n", failure.what());
  announce_change();
}

void refuse_after_failure() { refuse_unless(state().sticky_error == cudaSuccess, state().sticky_error); }

std::string hexadecimal(std::uint64_t value) {
  std::array<char, 24> digits{};
  std::snprintf(digits.data(), digits.size(), "0x%" PRIx64, value);
  return digits.data();
}

void expect_failure() {
  const std::lock_guard lock(state().mutex);
  state().failure_expected = true;
}

std::string failure() {
  const std::lock_guard lock(state().mutex);
  return state().failure_message;
}

std::string take_failure() {
  State& shared = state();
  const std::lock_guard lock(shared.mutex);
  shared.failure_expected = false;
  if (shared.sticky_error != cudaSuccess) {
    shared.sticky_error = cudaSuccess;
    ++shared.generation;
    forget_accesses();
    Clock::of_hosts() = {};
    this_thread().last_error = cudaSuccess;
  }
  return std::exchange(shared.failure_message, {});
}

}  // namespace shardwright::emulator
