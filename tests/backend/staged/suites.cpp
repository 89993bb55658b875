// SPDX-License-Identifier: MIT
// The typed suites on the deferred back end, with the tests that read its count of bytes.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "suite/together.cpp"

#include "backend/staged/traffic_test.cpp"
// NOLINTEND(bugprone-suspicious-include)
