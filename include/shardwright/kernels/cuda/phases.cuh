// SPDX-License-Identifier: MIT
// Small tasks in one launch. A task becomes phases, and a phase is tiles that may run in any order.
//
// Blocks draw tiles by ticket, and begin one when all tiles of the earlier phases are done. Those tickets
// were drawn by blocks that are running, so no block waits for one that the device has not started.
#pragma once

#include "shardwright/kernels/cuda/launch.cuh"

namespace shardwright::detail::cuda {

/// A phase has `tiles`, at most this many, and a `run(tile, fault)` that all threads of a block call.
inline constexpr int most_phase_tiles = 1024;

template <class Step>
struct ItemPhase {
  EachItem<Step> task;
  int tiles = static_cast<int>(lesser(ceil_div(task.count, most_threads), most_phase_tiles));

  __device__ __forceinline__ void run(int tile, Fault* fault) const {
#pragma unroll 1
    for (Index item = tile * most_threads + threadIdx.x; item < task.count; item += tiles * most_threads)
      task.step(item, fault);
  }
};

template <class Step>
ItemPhase<Step> phases_of(const Processor&, const EachItem<Step>& task) {
  return {task};
}
template <class First, class Second>
auto phases_of(const Processor& processor, const Sequence<First, Second>& tasks) {
  return sequence_of(phases_of(processor, tasks.first), phases_of(processor, tasks.second));
}

template <class Phase>
int widest_of(const Phase& phase) {
  return phase.tiles;
}
template <class First, class Second>
int widest_of(const Sequence<First, Second>& phases) {
  return static_cast<int>(greater(widest_of(phases.first), widest_of(phases.second)));
}

/// One block's way through the phases.
class Tickets {
 public:
  __device__ __forceinline__ Tickets(Progress* progress, Fault* fault) : progress_(progress), fault_(fault) {
    draw();
  }

  template <class Phase>
  __device__ __forceinline__ void run(const Phase& phase) {
    while (ticket_ < first_ + phase.tiles) {
      if (threadIdx.x == 0) {
        while (static_cast<volatile unsigned&>(progress_->done) < first_) continue;
        __threadfence();
      }
      __syncthreads();
      phase.run(static_cast<int>(ticket_ - first_), fault_);
      __syncthreads();
      if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(&progress_->done, 1U);
        __threadfence();
      }
      draw();
    }
    first_ += phase.tiles;
  }
  template <class First, class Second>
  __device__ __forceinline__ void run(const Sequence<First, Second>& phases) {
    run(phases.first);
    run(phases.second);
  }

  /// Each block ends on a ticket past the tiles. The one that has the last is alone, and clears the counts.
  __device__ __forceinline__ void end() const {
    if (threadIdx.x != 0 || ticket_ != first_ + gridDim.x - 1) return;
    __threadfence();
    *progress_ = {};
  }

 private:
  __device__ __forceinline__ void draw() {
    __shared__ unsigned drawn;
    if (threadIdx.x == 0) drawn = atomicAdd(&progress_->drawn, 1U);
    __syncthreads();
    ticket_ = drawn;
  }

  Progress* progress_;
  Fault* fault_;
  unsigned ticket_;
  unsigned first_ = 0;  // the ticket of the present phase's first tile
};

template <class Phases>
__global__ void __launch_bounds__(most_threads, 2)
    phases_kernel(const __grid_constant__ OneLaunch<Phases> fused, Fault* fault,
                  const __grid_constant__ Handshake call) {
  enter(call);  // every block must draw its tickets, even if this fails
  Tickets tickets(fused.progress, fault);
  tickets.run(fused.tasks);
  tickets.end();
  leave(call);
}

template <class Tasks>
cudaError_t perform(const Processor& processor, const OneLaunch<Tasks>& fused) {
  using Phases = decltype(phases_of(processor, fused.tasks));
  const OneLaunch<Phases> phases{fused.progress, phases_of(processor, fused.tasks)};
  return launch_in_call<phases_kernel<Phases>>(
      processor, lesser(widest_of(phases.tasks), 2 * processor.multiprocessors), most_threads, phases);
}

template <class Step>
__global__ void __launch_bounds__(most_threads)
    each_item_kernel(const __grid_constant__ ItemPhase<Step> phase, Fault* fault) {
  phase.run(static_cast<int>(blockIdx.x), fault);
}

template <class Step>
cudaError_t perform(const Processor& processor, const EachItem<Step>& task) {
  const ItemPhase<Step> phase{task};
  return launch<each_item_kernel<Step>>(processor, phase.tiles, most_threads, phase);
}

}  // namespace shardwright::detail::cuda
