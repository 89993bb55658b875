// SPDX-License-Identifier: MIT
// The typed suites in one program, so that it is started once for each mode.
#include "suite/together.cpp"

namespace sweep {
#include "suite/sweep_test.cpp"
}
