// SPDX-License-Identifier: MIT
#pragma once

#include <vector>

#include "nccl/request.hpp"

namespace shardwright::emulator {

/// Moves and reduces the data of one collective, given the buffers of every rank.
void perform_collective(const Request& request, const std::vector<Buffers>& ranks);

}  // namespace shardwright::emulator
