// SPDX-License-Identifier: MIT
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/failure.hpp"
#include "ptx/thread.hpp"
#include "races/block_order.hpp"

namespace shardwright::emulator {

/// Runs the threads of a block as far out of step as is legal: each thread until it has to wait for its warp,
/// and each warp until it has to wait for the block. One object serves many blocks and launches in turn.
class Block {
 public:
  /// Prepares for blocks of `grid`.
  void attach(Grid& grid);
  /// Prepares for the block with this linear index. `order` is null unless races are detected.
  void start(std::uint64_t index, std::unique_ptr<BlockOrder> order);
  /// Returns true when all threads have exited, or false if they seem to be waiting for another block.
  bool run();

  [[nodiscard]] BlockOrder* order() const { return order_.get(); }
  /// Where a thread spins. @pre `run` has returned false.
  [[nodiscard]] std::string describe_wait() const;

 private:
  /// Sets of lanes.
  struct Warp {
    std::uint32_t live = 0;
    std::uint32_t runnable = 0;
    std::uint32_t at_warp_operation = 0;
  };

  void run_warp(unsigned warp_index);
  void run_thread(unsigned index);
  void begin_thread(unsigned index);
  /// Returns the lanes that can go on.
  std::uint32_t complete_warp_operations(unsigned warp_index);
  void complete_barrier();
  Registers take_frame();
  [[nodiscard]] std::string describe(unsigned thread_index, const Instruction* position) const;
  [[noreturn]] void fail(const Failure& failure, unsigned thread_index, const Instruction* position) const;

  Grid* grid_ = nullptr;
  std::unique_ptr<BlockOrder> order_;
  Extents index_{};
  unsigned thread_count_ = 0;
  unsigned live_threads_ = 0;
  std::uint32_t global_polls_ = 0;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<Extents> thread_indices_;
  Extents indexed_extents_{};
  std::vector<std::byte> shared_;

  // A frame holds one thread's registers and local memory. A thread that exits hands its frame to the next,
  // so a kernel with no barrier needs only one, and its constants are written once.
  std::vector<std::uint64_t> frames_;
  std::vector<Registers> free_frames_;
  std::size_t frame_words_ = 0;
  std::size_t used_frames_ = 0;
};

}  // namespace shardwright::emulator
