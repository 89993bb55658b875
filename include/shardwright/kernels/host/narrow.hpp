// SPDX-License-Identifier: MIT
// NarrowFloats, on the calling thread.
#pragma once

#include "shardwright/core/narrow_task.hpp"
#include "shardwright/kernels/host/vector.hpp"

namespace shardwright::detail::host {

template <std::same_as<NarrowFloats> Task>
void perform(Processor, const Task& task) {
  constexpr Index lanes = vector_bytes / 4;
  using Lane =
      std::conditional_t<sizeof(Task) != 0, std::uint32_t, void>;  // so that nvcc never sees the vectors
  using Words = typename VectorOf<Lane, vector_bytes>::Type;
  using Reals = typename VectorOf<std::conditional_t<sizeof(Lane) != 0, float, void>, vector_bytes>::Type;
  using Halves =
      typename VectorOf<std::conditional_t<sizeof(Lane) != 0, std::uint16_t, void>, vector_bytes / 2>::Type;
  const Index columns = task.loops.extent[0];
  const Index from_stride = task.operands[0].stride[0];
  const Index to_stride = task.operands[1].stride[0];
  for (Index line = 0, lines = task.loops.elements() / columns; line < lines; ++line) {
    const std::byte* const from = task.start_of(0, line);
    std::byte* const to = task.start_of(1, line);
    Index column = 0;
    for (; from_stride == 4 && to_stride == 2 && column + lanes <= columns; column += lanes) {
      Reals values;
      std::memcpy(&values, from + 4 * column, sizeof(values));
      const Words words = task.to_half ? float_to_half<Words>(values) : float_to_bfloat<Words>(values);
      const Halves halves = __builtin_convertvector(words, Halves);
      std::memcpy(to + 2 * column, &halves, sizeof(halves));
    }
    for (; column < columns; ++column) {
      float value = 0;
      std::memcpy(&value, from + column * from_stride, 4);
      const std::uint16_t bits = task.narrow(value);
      std::memcpy(to + column * to_stride, &bits, 2);
    }
  }
}

}  // namespace shardwright::detail::host
