// SPDX-License-Identifier: MIT
#pragma once

#include "ptx/kernel.hpp"

namespace shardwright::emulator {

/// `kernel`, or a copy with the change that `set_mutant` asked for. The copy lasts as long as the process.
const Kernel* kernel_to_launch(const Kernel& kernel);

}  // namespace shardwright::emulator
