// SPDX-License-Identifier: MIT
// Runs a batch of jobs on the calling thread.
#pragma once

#include "shardwright/kernels/host/reduce.hpp"

namespace shardwright::detail::host {

struct Tuning {
  /// A batch that writes this much goes past the caches. Streaming gains about 1.4 times on outputs that do
  /// not fit, and loses 2 to 3 times on those that do.
  static constexpr Index stream_from_bytes = 8 << 20;
  /// Jobs over parts of rows often share cache lines and pages, so such jobs advance together, about
  /// this much at a time.
  static constexpr Index lockstep_bytes = 16 << 10;
  static constexpr Index lockstep_job_bytes = 8 << 10;  ///< and no less for each, to pay for its set-up
  static constexpr Index lockstep_below_row_bytes = 32 << 10;
};

inline std::span<Operand> operands_of(const Job& job, const Batch& batch) {
  return {batch.operands + job.first_operand, static_cast<std::size_t>(job.sources + job.targets)};
}

/// Data in cache gains only where rows share lines. Transposing jobs have tiles of their own.
[[gnu::noinline]] inline bool takes_steps(const Job& job, const Batch& batch, bool stream) {
  if (!dense_along(operands_of(job, batch), 0, job.width)) return false;
  // Among so many jobs, the next row that each has fetched ahead would be gone before its turn. One plane of
  // a block is about as short as a step.
  if (job.is_in_block && (job.depth == 2 || job.extent[0] * job.width >= Lookahead::ahead_bytes))
    return false;
  return job.extent[0] * job.width < (stream ? Tuning::lockstep_below_row_bytes : short_row_bytes);
}

/// Whether a batch's stores go past the caches, and in how many steps its jobs advance together.
[[gnu::noinline]] inline std::pair<bool, Index> pace_of(const Batch& batch) {
  Index bytes = 0;
  for (const Job& job : batch.jobs) bytes += job.elements() * job.width * job.targets;
  const bool stream = greater(bytes, batch.whole_bytes) >= Tuning::stream_from_bytes;
  if (bytes < Tuning::lockstep_bytes || batch.jobs.size() == 1) return {stream, 1};
  Index lockstep_bytes = 0;
  for (const Job& job : batch.jobs)
    if (takes_steps(job, batch, stream)) lockstep_bytes += job.elements() * job.width;
  const Index step_bytes =
      greater(Tuning::lockstep_bytes, std::ssize(batch.jobs) * Tuning::lockstep_job_bytes);
  return {stream, lesser(1 + lockstep_bytes / step_bytes, INT32_MAX)};
}

/// Those of a job's outermost loop, from the first to the end.
using Trips = std::pair<Index, Index>;
[[gnu::noinline]] inline Trips trips_in(const Job& job, const Batch& batch, bool stream, Index step,
                                        Index steps) {
  const Index trips = job.extent[job.depth - 1];
  if (!takes_steps(job, batch, stream)) return {0, step == 0 ? trips : 0};
  const Index each = round_up(ceil_div(trips, steps),
                              job.depth == 2 && job.extent[0] * job.width < short_row_bytes ? 16 : 1);
  return {step * each, lesser(trips, (step + 1) * each)};
}

/// `A` is an Arithmetic: only the kernels that it allows are instantiated.
template <class A>
class Kernels {
  using T = typename A::Element;
  static constexpr Index width = sizeof(T);

 public:
  static void run([[maybe_unused]] const Batch& batch) {
#if !defined(__CUDA_ARCH__)  // nvcc's pass for the device refuses the vector types, even in host code
    const bool is_small = batch.whole_bytes > 0 && batch.whole_bytes < Tuning::lockstep_bytes;
    is_small ? run_small(batch) : run_jobs(batch);
#endif
  }

 private:
  /// Choosing a kernel would take as long as running it.
  [[gnu::noinline]] static void run_small(const Batch& batch) {
    for (const Job& job : batch.jobs) {
      const std::span<Operand> operands = operands_of(job, batch);
      const Operands targets = operands.subspan(static_cast<std::size_t>(job.sources));
      const Index bytes = job.extent[0] * job.width;
      if (job.is_one_row && job.combine == Combine::copy) {
        for (const Operand& target : targets)
          std::memcpy(target.data, operands[0].data, static_cast<std::size_t>(bytes));
        continue;
      }
      if constexpr (A::reduction != Op::none) {
        if (job.is_one_row && job.combine == Combine::reduce) {
          write_rows<width>(
              Reduced<T, A::reduction, A::averages>{operands.first(static_cast<std::size_t>(job.sources)),
                                                    job.divisor},
              targets, 1, bytes, Stores::cached);
          continue;
        }
      }
      run_loop(job, operands, job.depth - 1, 0, job.extent[job.depth - 1], false);
    }
  }

  [[gnu::noinline]] static void run_jobs(const Batch& batch) {
    const auto [stream, steps] = pace_of(batch);
    for (Index step = 0; step < steps; ++step) {
      for (const Job& job : batch.jobs) {
        const auto [first, end] =
            steps == 1 ? Trips{0, job.extent[job.depth - 1]} : trips_in(job, batch, stream, step, steps);
        if (first < end) run_loop(job, operands_of(job, batch), job.depth - 1, first, end, stream);
      }
    }
    if (stream) finish_streaming();
  }

  /// Trips [first, end) of `loop`, with all the loops inside it.
  [[gnu::noinline]] static void run_loop(const Job& job, std::span<Operand> operands, int loop, Index first,
                                         Index end, bool stream) {
    if (loop == 1) {
      const Shifted rows(operands, 1, first);
      return run_plane(job, operands, {job.extent[0], end - first, stream});
    }
    for (Index trip = first; trip < end; ++trip) {
      const Shifted inner(operands, loop, trip);
      run_loop(job, operands, loop - 1, 0, job.extent[loop - 1], stream);
    }
  }

  static void run_plane(const Job& job, std::span<Operand> operands, const Plane& plane) {
    [[maybe_unused]] const auto sources = static_cast<std::size_t>(job.sources);
    if constexpr (A::any_width) {
      if (job.combine == Combine::copy) return copy_any(operands[0], operands.subspan(1), plane, job.width);
      if constexpr (A::converts) convert_plane(A(), job, operands, plane);
    } else {
      if (job.combine == Combine::copy) return copy_plane<width>(operands[0], operands.subspan(1), plane);
      if (job.combine == Combine::zero) return zero_plane<width>(operands, plane);
      if constexpr (A::reduction != Op::none)
        if (job.combine == Combine::reduce)
          return reduce_plane<T, A::reduction, A::averages>(operands, sources, plane, job.divisor);
      if constexpr (A::splits)
        if (job.combine == Combine::split)
          return reduce_plane<T, Op::sum, true>(operands, sources, plane, job.divisor);
      if constexpr (A::fills)
        fill_plane(static_cast<T>(identity<Accumulator<T>>(job.combine == Combine::one)), operands, plane);
    }
  }
};

}  // namespace shardwright::detail::host
