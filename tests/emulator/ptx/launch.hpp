// SPDX-License-Identifier: MIT
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "ptx/kernel.hpp"

namespace shardwright::emulator {

using Extents = std::array<unsigned, 3>;

/// A kernel with all that it was launched with.
struct Launch {
  const Kernel* kernel = nullptr;
  int device = 0;
  Extents grid{};
  Extents block{};
  std::uint32_t dynamic_shared_bytes = 0;
  /// Laid out as `kernel->parameters` says.
  std::vector<std::byte> parameters;
};

/// Runs every block to its end, one at a time unless a block spins on another.
/// @throws Failure that names the kernel, the block, the thread and the source line.
void run_grid(const Launch& launch);

}  // namespace shardwright::emulator
