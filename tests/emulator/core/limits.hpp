// SPDX-License-Identifier: MIT
#pragma once

#include <array>
#include <cstddef>

/// The shape of an emulated device: compute capability 8.0, but with few multiprocessors to keep grids small.
namespace shardwright::emulator::limits {

inline constexpr int device_count = 32;
inline constexpr int multiprocessors = 2;
inline constexpr unsigned warp_size = 32;
inline constexpr unsigned threads_per_block = 1024;
inline constexpr int threads_per_multiprocessor = 2048;
inline constexpr int blocks_per_multiprocessor = 32;
inline constexpr int registers_per_block = 65'536;
inline constexpr std::array<unsigned, 3> block_extents{1024, 1024, 64};
inline constexpr std::array<unsigned, 3> grid_extents{2'147'483'647, 65'535, 65'535};
inline constexpr std::size_t shared_bytes_per_block = 49'152;
inline constexpr std::size_t shared_bytes_per_block_opt_in = 166'912;
inline constexpr std::size_t shared_bytes_per_multiprocessor = 167'936;
inline constexpr std::size_t memory_bytes = std::size_t{8} << 30;

}  // namespace shardwright::emulator::limits
