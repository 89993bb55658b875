// SPDX-License-Identifier: MIT
// The conformance runner with a process for each rank. Every process comes to the same verdicts, so only the
// first prints them.
#include "conformance/main.cpp"

namespace {

struct Hush {
  Hush() {
    if (harness::Processes::get().rank() != 0) std::cout.setstate(std::ios::badbit);
  }
} const hush;

}  // namespace
