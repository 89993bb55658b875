// SPDX-License-Identifier: MIT
// The conformance runner under mpirun. Every process comes to the same verdicts, so only the first prints
// them.
#include "conformance/main.cpp"

namespace {

struct Hush {
  Hush() {
    if (testing::MpiProcesses::get().rank() != 0) std::cout.setstate(std::ios::badbit);
  }
} const hush;

}  // namespace
