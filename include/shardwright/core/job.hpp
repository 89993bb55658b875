// SPDX-License-Identifier: MIT
// What kernels are given: loops over addresses, with no trace of ranks or placements.
#pragma once

#include "shardwright/core/buffer.hpp"
#include "shardwright/core/schedule.hpp"
#include "shardwright/core/sort.hpp"

namespace shardwright::detail {

inline constexpr int max_loops = 2 * max_dims;

struct Operand {
  std::byte* data = nullptr;
  Index stride[max_loops] = {};  ///< in bytes, innermost loop first

  // Of a paged buffer, until its job is closed: `data` is then as if the first block went on for ever.
  const BlockTable* table = nullptr;
  Index index = 0;   ///< of `data`, along the paged dimension
  Index period = 0;  ///< what a trip of that dimension's outer loop adds to it

  void advance(int loop, Index trips) {
    data += trips * stride[loop];
    if (table != nullptr && loop / 2 == table->loop / 2)
      index += loop == table->loop ? trips : trips * period;
  }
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
  bool is_in_block = false;      ///< of a paged buffer
  Index extent[max_loops] = {};  ///< innermost loop first
  Conversion conversion = {};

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
  operand.table = buffer.table;
  if (buffer.table != nullptr) {
    operand.index = box.at[buffer.table->dim].start;
    operand.period = box.at[buffer.table->dim].stride;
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
    has_blocks_ = false;
  }

  /// If there are paged ones, orders the jobs from `first` on by where they read, so that those of one block
  /// follow one another.
  [[gnu::noinline]] void order_blocks(int first) {
    if (!has_blocks_) return;
    shell_sort(jobs_.begin() + first, size() - first,
               [this](const Job& job) { return address_of(operands_[job.first_operand].data); });
  }

  /// Opens a job. Add its sources, then its targets, and close it.
  [[gnu::noinline]] void open(const Job& job) { jobs_.push_back(job).first_operand = operands_.size(); }
  [[gnu::noinline]] void add_source(const Operand& source) {
    operands_.push_back(source);
    ++jobs_.back().sources;
  }
  /// Leaves out a copy onto itself, which is what a call in place makes of the rank's own part.
  [[gnu::noinline]] void add_target(const Operand& target) {
    const Operand* const source = operands_.begin() + jobs_.back().first_operand;
    if (jobs_.back().combine == Combine::copy && source->data == target.data && source->table == target.table)
      return;
    operands_.push_back(target);
    ++jobs_.back().targets;
  }
  /// Drops the job if it has nothing to do. One with a paged operand becomes a job for each block.
  [[gnu::noinline]] void close() {
    Job& job = jobs_.back();
    if (job.targets == 0 || job.elements() == 0) {
      operands_.shrink_to(job.first_operand);
      return jobs_.shrink_to(jobs_.size() - 1);
    }
    for (int i = job.first_operand; i < operands_.size(); ++i)
      if (operands_[i].table != nullptr) return cut_by_blocks(i);
    simplify(job, &operands_[job.first_operand]);
  }
  [[gnu::noinline]] void add(const Job& job, const Operand& source, const Operand& target) {
    open(job);
    add_source(source);
    add_target(target);
    close();
  }

 private:
  [[gnu::noinline]] void cut_by_blocks(int paged) {
    const Job whole = jobs_.back();
    jobs_.shrink_to(jobs_.size() - 1);
    const BlockTable& table = *operands_[paged].table;
    const auto loop = static_cast<int>(table.loop);
    const Index length = whole.extent[loop];
    const int count = whole.sources + whole.targets;
    bool has_other_tables = false;
    for (int i = paged + 1; i < whole.first_operand + count; ++i)
      has_other_tables = has_other_tables || operands_[i].table != nullptr;
    has_blocks_ = true;
    for (Index done = 0, last_extent = 0;
         done < length * (loop + 1 < whole.depth ? whole.extent[loop + 1] : 1);) {
      const Index inner = done % length;
      const Index outer = done / length;
      const Index index = operands_[paged].index + inner + outer * operands_[paged].period;
      const Index block = index / table.length;
      const Index extent = lesser(length - inner, (block + 1) * table.length - index);
      done += extent;
      // Most parts differ from the one before only in their addresses, and need not be simplified again.
      const bool repeats = std::exchange(last_extent, extent) == extent && !has_other_tables;
      const int model = (repeats ? jobs_.back() : whole).first_operand;
      open(repeats ? jobs_.back() : whole);
      for (int i = 0; i < count; ++i) {
        Operand& operand = operands_.push_back(operands_[model + i]);
        const Operand& origin = operands_[whole.first_operand + i];
        if (repeats) {
          operand.data = origin.data + inner * origin.stride[loop] + outer * origin.stride[loop + 1];
        } else {
          operand.advance(loop, inner);
          operand.advance(loop + 1, outer);
        }
      }
      Job& part = jobs_.back();
      Operand& own = operands_[part.first_operand + paged - whole.first_operand];
      own.data +=
          table.blocks()[block] * table.block_bytes - block * table.length * operands_[paged].stride[loop];
      if (repeats) continue;
      own.table = nullptr;
      part.extent[loop] = extent;
      part.extent[loop + 1] = 1;
      part.is_in_block = true;
      close();
    }
  }

  List<Job> jobs_;
  List<Operand> operands_;
  bool has_blocks_ = false;
};

}  // namespace shardwright::detail
