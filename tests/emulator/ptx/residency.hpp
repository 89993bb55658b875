// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>

#include "ptx/kernel.hpp"

/// Which blocks the multiprocessors hold. A block keeps its place until it ends, even while it waits.
namespace shardwright::emulator {

/// How many such blocks one multiprocessor can hold.
int occupancy(const Kernel& kernel, int threads, std::size_t dynamic_shared_bytes);

/// How many more blocks of that occupancy `device` has room for.
int free_places(int device, int occupancy);

/// Puts a block on the emptiest multiprocessor, and returns which that is. @pre There is room.
std::size_t take_place(int device, int occupancy);
void leave_place(int device, int occupancy, std::size_t multiprocessor);

}  // namespace shardwright::emulator
