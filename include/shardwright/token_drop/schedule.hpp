// SPDX-License-Identifier: MIT
// How many tokens to keep at each step of training, and what that costs.
#pragma once

#include "shardwright/core/error.hpp"

namespace shardwright {

/// The kept length rises in a line from `min_kept` to `max_kept`, the whole sequence. It has no state, so
/// there is nothing to put in a checkpoint.
struct TokenSchedule {
  std::int64_t min_kept = 0;
  std::int64_t max_kept = 0;
  std::int64_t ramp_steps = 0;
  std::int64_t multiple = 1;

  /// What a step processes.
  struct Model {
    std::int64_t batch = 0;  ///< the global batch
    std::int64_t layers = 0;
    std::int64_t dropping_layers = 0;
  };

  /// The line's value rounded down to the multiple, but never below `min_kept` rounded up to it, and never
  /// above `max_kept`. Steps count from 0.
  constexpr std::int64_t kept(std::int64_t step) const {
    using namespace detail;
    if (min_kept < 1 || max_kept < min_kept || max_kept > INT32_MAX || ramp_steps < 1 || multiple < 1)
      fail<UsageError>({"TokenSchedule: min_kept ", min_kept, ", max_kept ", max_kept, ", ramp_steps ",
                        ramp_steps, " and multiple ", multiple,
                        " must all be 1 or more, with min_kept <= max_kept < 2^31."});
    if (step < 0) fail<UsageError>({"TokenSchedule: the step is ", step, ", but must be 0 or more."});
    if (multiple >= max_kept) return max_kept;
    const double rise = static_cast<double>(step) / static_cast<double>(ramp_steps) *
                        static_cast<double>(max_kept - min_kept);
    if (rise >= static_cast<double>(max_kept + multiple)) return max_kept;
    const auto line = static_cast<Index>(rise + static_cast<double>(min_kept));
    return lesser(max_kept, greater(line / multiple * multiple, round_up(min_kept, multiple)));
  }

  /// The tokens that all layers process in `steps` steps from `first_step` on.
  constexpr std::int64_t layer_tokens(const Model& model, std::int64_t steps,
                                      std::int64_t first_step = 0) const {
    using namespace detail;
    if (model.batch < 0 || model.dropping_layers < 0 || model.layers < model.dropping_layers || steps < 0)
      fail<UsageError>({"layer_tokens: batch ", model.batch, ", layers ", model.layers, ", dropping_layers ",
                        model.dropping_layers, " and steps ", steps,
                        " must all be 0 or more, with dropping_layers <= layers."});
    const auto sum = [](Index a, Index b) { return a + lesser(b, INT64_MAX - a); };
    Index kept_tokens = 0;
    for (Index done = 0, value = kept(first_step); done < steps; value = kept(sum(done, first_step))) {
      const Index end =
          bisect(done + 1, steps, [&](Index step) { return kept(sum(step, first_step)) != value; });
      kept_tokens = sum(kept_tokens, saturated_product(end - done, value));
      done = end;
    }
    const Index total = saturated_product(
        model.batch,
        sum(saturated_product(kept_tokens, model.dropping_layers),
            saturated_product(saturated_product(steps, max_kept), model.layers - model.dropping_layers)));
    if (total == INT64_MAX) fail<LimitError>({"layer_tokens: the count does not fit 64 bits."});
    return total;
  }
};

}  // namespace shardwright
