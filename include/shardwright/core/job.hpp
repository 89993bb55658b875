// SPDX-License-Identifier: MIT
// What kernels are given: loops over addresses, with no trace of ranks or placements.
#pragma once

#include "shardwright/core/buffer.hpp"
#include "shardwright/core/schedule.hpp"

namespace shardwright::detail {

inline constexpr int max_loops = 2 * max_dims;

struct Operand {
  std::byte* data = nullptr;
  Index stride[max_loops] = {};  ///< in bytes, innermost loop first
};

/// Combines the sources and stores the result to every target. A target may be the very same as a source.
struct Job {
  Index width = 1;  ///< of the targets' elements, in bytes
  Combine combine = Combine::copy;
  int divisor = 1;
  int first_operand = 0;  ///< the sources, in order, and then the targets
  int sources = 0;
  int targets = 0;
  int depth = 0;
  bool is_one_row = false;       ///< and it is dense, with elements of `width` in every operand
  Index extent[max_loops] = {};  ///< innermost loop first

  Index elements() const {
    Index total = 1;
    for (int loop = 0; loop < depth; ++loop) total *= extent[loop];
    return total;
  }
};

/// Jobs that may run in any order. Kernels may move an operand's `data` as they go, but put it back.
struct Batch {
  std::span<const Job> jobs;
  Operand* operands = nullptr;
  Index whole_bytes = 0;  ///< if known: what it writes, with any other pieces of the same run of work
};

/// A box of a buffer, as two loops per dimension.
[[gnu::noinline]] inline Operand operand_of(const Buffer& buffer, const Box& box, Index element_bytes) {
  Operand operand{buffer.data};
  for (int dim = 0; dim < box.dims; ++dim) {
    const Run& run = box.at[dim];
    // The stride of a dimension of extent 1 may be anything.
    const Index stride = buffer.extents[dim] > 1 ? buffer.strides[dim] * element_bytes : 0;
    const int loop = 2 * (box.dims - 1 - dim);
    operand.stride[loop] = stride;
    operand.stride[loop + 1] = run.count > 1 ? stride * run.stride : 0;
    operand.data += run.start * stride;
  }
  return operand;
}

/// A job with the loops of `operand_of`, and no operands yet.
[[gnu::noinline]] inline Job job_of(const Box& box, Index width, Combine combine, int divisor = 1) {
  Job job{width, combine, divisor};
  for (int dim = box.dims - 1; dim >= 0; --dim) {
    job.extent[job.depth++] = box.at[dim].length;
    job.extent[job.depth++] = box.at[dim].count;
  }
  if (job.extent[job.depth - 1] == 1) --job.depth;
  return job;
}

/// The elements of `loops`, one after another from `data` on.
inline Operand packed_operand(const Job& loops, std::byte* data, Index width) {
  Operand packed{data};
  for (int loop = 0; loop < loops.depth; ++loop) {
    packed.stride[loop] = width;
    width *= loops.extent[loop];
  }
  return packed;
}

/// Leaves as few loops as possible, at least two. Loop 0 is the one along which the first target is densest.
/// If the first source is densest along another, that one is loop 1, so a kernel sees a transposition there.
[[gnu::noinline]] inline void simplify(Job& job, Operand* operands) {
  const std::span<Operand> all(operands, static_cast<std::size_t>(job.sources + job.targets));
  const Operand& target = operands[job.sources];

  int order[max_loops + 2] = {};
  int kept = 0;
  for (int loop = 0; loop < job.depth; ++loop) {
    if (job.extent[loop] == 1) continue;
    int at = kept++;
    for (; at > 0 && magnitude(target.stride[order[at - 1]]) > magnitude(target.stride[loop]); --at)
      order[at] = order[at - 1];
    order[at] = loop;
  }

  int depth = 0;
  for (int i = 0; i < kept; ++i) {
    bool continues = depth > 0;
    for (const Operand& operand : all)
      continues = continues &&
                  operand.stride[order[i]] == operand.stride[order[depth - 1]] * job.extent[order[depth - 1]];
    if (continues) {
      job.extent[order[depth - 1]] *= job.extent[order[i]];
    } else {
      order[depth++] = order[i];
    }
  }

  int densest = 0;
  for (int i = 1; i < depth; ++i)
    if (operands->stride[order[i]] != 0 &&
        magnitude(operands->stride[order[i]]) < magnitude(operands->stride[order[densest]]))
      densest = i;
  for (; densest > 1; --densest) std::swap(order[densest], order[densest - 1]);

  while (depth < 2) order[depth++] = -1;

  const auto reorder = [&](Index(&values)[max_loops], Index filler) {
    Index reordered[max_loops];
    for (int i = 0; i < depth; ++i) reordered[i] = order[i] < 0 ? filler : values[order[i]];
    for (int i = 0; i < depth; ++i) values[i] = reordered[i];
  };
  reorder(job.extent, 1);
  for (Operand& operand : all) reorder(operand.stride, 0);
  job.depth = depth;
  job.is_one_row = job.extent[1] == 1;
  for (const Operand& operand : all) job.is_one_row = job.is_one_row && operand.stride[0] == job.width;
}

/// Jobs and their operands, as an executor builds them up.
class JobList {
 public:
  JobList() = default;
  [[gnu::noinline]] JobList(Index most_jobs, Index most_operands, Arena* arena)
      : jobs_(arena), operands_(arena) {
    jobs_.reserve(most_jobs);
    operands_.reserve(most_operands);
  }

  int size() const { return jobs_.size(); }
  int operands() const { return operands_.size(); }
  Batch batch(int first, int end) { return {jobs_.part(first, end - first), operands_.begin()}; }
  void clear() {
    jobs_.clear();
    operands_.clear();
  }

  /// Opens a job. Add its sources, then its targets, and close it.
  [[gnu::noinline]] void open(const Job& job) { jobs_.push_back(job).first_operand = operands_.size(); }
  [[gnu::noinline]] void add_source(const Operand& source) {
    operands_.push_back(source);
    ++jobs_.back().sources;
  }
  /// Leaves out a copy onto itself, which is what a call in place makes of the rank's own part.
  [[gnu::noinline]] void add_target(const Operand& target) {
    if (jobs_.back().combine == Combine::copy && operands_[jobs_.back().first_operand].data == target.data)
      return;
    operands_.push_back(target);
    ++jobs_.back().targets;
  }
  /// Drops the job if it has nothing to do.
  [[gnu::noinline]] void close() {
    Job& job = jobs_.back();
    if (job.targets > 0 && job.elements() > 0) return simplify(job, &operands_[job.first_operand]);
    operands_.shrink_to(job.first_operand);
    jobs_.shrink_to(jobs_.size() - 1);
  }
  [[gnu::noinline]] void add(const Job& job, const Operand& source, const Operand& target) {
    open(job);
    add_source(source);
    add_target(target);
    close();
  }

 private:
  List<Job> jobs_;
  List<Operand> operands_;
};

}  // namespace shardwright::detail
