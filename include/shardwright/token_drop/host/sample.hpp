// SPDX-License-Identifier: MIT
// Draws kept tokens, with a group of them in each lane of a vector.
#pragma once

#include "shardwright/kernels/host/widths.hpp"
#include "shardwright/token_drop/host/index_writer.hpp"
#include "shardwright/token_drop/selection.hpp"

namespace shardwright::detail::host {

/// The first tokens of a row keep their state between tosses; that of later ones is worked out again.
inline constexpr Index remembered_tokens = 1 << 16;

#define SHARDWRIGHT_EACH_WIDTH "shardwright/token_drop/host/sample.inc"
#include "shardwright/kernels/host/each_width.inc"

template <class I>
void perform(Processor processor, const SampleTokens<I>& task) {
  const Index step = step_of(task, processor.fault);
  if (step >= 0) with_lines([&](auto width) { sample_rows(width, task, step); });
}

}  // namespace shardwright::detail::host
