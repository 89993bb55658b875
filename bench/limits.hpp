// SPDX-License-Identifier: MIT
// What one core can do by itself with stores that go past the caches, which the C library makes only above a
// size of its own choosing. Like the peers, limits.cpp is always built for the processor at hand.
#pragma once

#include <cstddef>

namespace bench {

/// @pre `to` is aligned to 64 bytes.
void streaming_copy(float* to, const float* from, std::size_t bytes);
void streaming_add(float* to, const float* first, const float* second, std::size_t bytes);

}  // namespace bench
