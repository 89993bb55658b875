// SPDX-License-Identifier: MIT
#pragma once

#include <driver_types.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace shardwright::emulator {

/// A bug in the program under test, or something the emulator does not know. It fails the process.
struct Failure : std::runtime_error {
  explicit Failure(const std::string& message, cudaError_t code = cudaErrorLaunchFailure)
      : std::runtime_error(message), code(code) {}
  cudaError_t code;
};

/// An error that CUDA documents and a program may handle. The call returns it and nothing else happens.
struct Refusal {
  cudaError_t code;
};

inline void refuse_unless(bool condition, cudaError_t code = cudaErrorInvalidValue) {
  if (!condition) throw Refusal{code};
}

/// Makes `failure` the sticky error of every device, unless there is one already, and wakes all waiters.
void record(const Failure& failure);

/// Throws the sticky error, if there is one, as a Refusal.
void refuse_after_failure();

std::string hexadecimal(std::uint64_t value);

/// Joins strings and numbers into a message.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string result;
  const auto append = [&]<class Part>(const Part& part) {
    if constexpr (std::is_arithmetic_v<Part>) {
      result += std::to_string(part);
    } else {
      result += std::string_view(part);
    }
  };
  (append(parts), ...);
  return result;
}

}  // namespace shardwright::emulator
