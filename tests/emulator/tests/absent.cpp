// SPDX-License-Identifier: MIT
// Linked without the emulator, as a test for the real libraries is.
#include "emulator.hpp"

int main() {
  if (!shardwright::emulator::present()) return 0;
  shardwright::emulator::reset_counters();
  return 1;
}
