// SPDX-License-Identifier: MIT
// Assertions that several test programs share.
#pragma once

#include <doctest/doctest.h>

#include <string>
#include <vector>

namespace testing {

/// The message of the `E` that `work` throws.
template <class E, class Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const E& error) {
    return error.what();
  }
  return "nothing was thrown";
}

inline void check_mentions(const std::string& message, std::initializer_list<const char*> parts) {
  for (const std::string part : parts)
    CHECK_MESSAGE(message.find(part) != std::string::npos, message, " lacks: ", part);
}

}  // namespace testing
