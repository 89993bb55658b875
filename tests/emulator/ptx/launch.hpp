// SPDX-License-Identifier: MIT
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "core/operation.hpp"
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

  [[nodiscard]] unsigned threads() const { return block[0] * block[1] * block[2]; }
};

/// It runs one block at a time, unless a block spins. When all its blocks wait, it lets other work run.
/// A Failure of its own names the kernel, the block, the thread and the source line.
OperationPointer operation_for(std::shared_ptr<const Launch> launch);

}  // namespace shardwright::emulator
