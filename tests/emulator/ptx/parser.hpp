// SPDX-License-Identifier: MIT
#pragma once

#include <string_view>

#include "ptx/kernel.hpp"

namespace shardwright::emulator {

/// Translates the kernel whose text starts at `source`, just after `.entry`.
/// @throws Failure if any part of it is unknown, whether or not a thread would get there.
Kernel parse_kernel(Module& module, std::string_view source);

}  // namespace shardwright::emulator
