// SPDX-License-Identifier: MIT
// NarrowFloats, on a GPU.
#pragma once

#include "shardwright/core/narrow_task.hpp"
#include "shardwright/kernels/cuda/processor.cuh"

namespace shardwright::detail::cuda {

/// A block takes up to `blockDim.x * PerThread` columns of one line.
template <int PerThread>
__global__ void narrow_kernel(const __grid_constant__ NarrowFloats task, Index stretches) {
  const Index line = blockIdx.x / stretches;
  const std::byte* const from = task.start_of(0, line);
  std::byte* const to = task.start_of(1, line);
  const Index first = (blockIdx.x - line * stretches) * PerThread * blockDim.x + threadIdx.x;
  float values[PerThread] = {};
#pragma unroll
  for (int i = 0; i < PerThread; ++i)
    if (const Index column = first + i * blockDim.x; column < task.loops.extent[0])
      values[i] = *reinterpret_cast<const float*>(from + column * task.operands[0].stride[0]);
#pragma unroll
  for (int i = 0; i < PerThread; ++i)
    if (const Index column = first + i * blockDim.x; column < task.loops.extent[0])
      *reinterpret_cast<std::uint16_t*>(to + column * task.operands[1].stride[0]) = task.narrow(values[i]);
}

template <std::same_as<NarrowFloats> Task>
cudaError_t perform(Processor processor, const Task& task) {
  constexpr int per_thread = 8;
  const Index columns = task.loops.extent[0];
  const Index threads = lesser(round_up(ceil_div(columns, per_thread), 32), 256);
  const Index stretches = ceil_div(columns, threads * per_thread);
  return launch(narrow_kernel<per_thread>, task.loops.elements() / columns * stretches, threads,
                processor.stream, task, stretches);
}

}  // namespace shardwright::detail::cuda
