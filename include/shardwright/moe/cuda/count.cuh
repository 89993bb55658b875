// SPDX-License-Identifier: MIT
// CountSlots on a GPU, as three phases: each warp counts a stretch of the slots, a scan adds up the
// stretches' counts, and each slot's turn gains those of the stretches before its own.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "shardwright/kernels/cuda/phases.cuh"
#include "shardwright/moe/tasks.hpp"

namespace shardwright::detail::cuda {

inline constexpr int block_warps = most_threads / 32;
inline constexpr int most_shared_bins = 1024;

/// This warp's. It is no template, so that a kernel with several sorts has one array.
__device__ __forceinline__ Count* shared_bins() {
  __shared__ Count bins[block_warps][most_shared_bins];
  return bins[threadIdx.x / 32];
}

/// A count for each bin and stretch, and in one more bin each stretch's first bad slot.
struct StretchCounts {
  Index slots;
  Count bins;
  Count* data;
  /// With many bins there are few stretches, so that the table stays in proportion to the input.
  int stretches = static_cast<int>(most_counts() / (bins + 1));
  unsigned stretch_slots = static_cast<unsigned>(round_up(greater(ceil_div(slots, stretches), 1), 32));

  /// It grows with both the slots and the bins.
  Index most_counts() const {
    const Index wanted = lesser(ceil_div(slots, 256), 1024) * (bins + 1);
    return greater(lesser(wanted, 4 * slots + (1 << 16)), bins + 1);
  }
  __device__ __forceinline__ Count* of(Index bin) const { return data + bin * stretches; }
};

/// `ids[slot]` is a slot's id.
template <class Ids>
struct CountStretches {
  StretchCounts table;
  Ids ids;
  Count* turns;
  int tiles = static_cast<int>(ceil_div(table.stretches, block_warps));

  __device__ __forceinline__ void run(int tile, Fault*) const {
    const int stretch = tile * block_warps + static_cast<int>(threadIdx.x / 32);
    if (stretch >= table.stretches) return;
    const unsigned lane = threadIdx.x % 32;
    const bool is_shared = table.bins <= most_shared_bins;
    Count* const counts = is_shared ? shared_bins() : table.data + stretch;
    const Index stride = is_shared ? 1 : table.stretches;
    for (Count bin = lane; bin < table.bins; bin += 32) counts[bin * stride] = 0;
    __syncwarp();

    Count first_bad = no_bad_slot;
    const Index end = lesser(Index{stretch + 1} * table.stretch_slots, table.slots);
    for (Index first = Index{stretch} * table.stretch_slots; first < end; first += 32) {
      const Index slot = first + lane;
      const Index id = slot < end ? ids[slot] : -1;
      const bool is_good = id >= 0 && id < table.bins;
      const unsigned alike = __match_any_sync(~0U, is_good ? static_cast<int>(id) : -1);
      const int ahead = __popc(alike & ((1U << lane) - 1));
      const Count earlier = is_good ? counts[id * stride] : 0;
      if (const unsigned bad = __ballot_sync(~0U, !is_good && id != -1); bad != 0)
        first_bad = static_cast<Count>(lesser(first_bad, first + __ffs(static_cast<int>(bad)) - 1));
      __syncwarp();
      if (is_good && ahead == 0) counts[id * stride] = earlier + __popc(alike);
      if (slot < end) turns[slot] = is_good ? earlier + ahead : -1;
      __syncwarp();
    }
    for (Count bin = lane; is_shared && bin < table.bins; bin += 32) table.of(bin)[stretch] = counts[bin];
    if (lane == 0) table.of(table.bins)[stretch] = first_bad;
  }
};

/// A warp takes a bin, and makes each of its counts the sum of those before.
struct ScanStretches {
  StretchCounts table;
  Count* counts;
  Count* first_bad;
  int tiles = static_cast<int>(lesser(ceil_div(table.bins + 1, block_warps), most_phase_tiles));

  __device__ __forceinline__ void run(int tile, Fault*) const {
    using Scan = cub::WarpScan<Count>;
    __shared__ typename Scan::TempStorage shared[block_warps];
    const int warp = static_cast<int>(threadIdx.x / 32);
    const int lane = static_cast<int>(threadIdx.x % 32);
    for (Count bin = tile * block_warps + warp; bin <= table.bins; bin += tiles * block_warps) {
      Count* const line = table.of(bin);
      Count total = bin < table.bins ? 0 : no_bad_slot;
      for (int first = 0; first < table.stretches; first += 32) {
        const bool is_inside = first + lane < table.stretches;
        Count before = 0;
        Count all = 0;
        if (bin < table.bins) {
          Scan(shared[warp]).ExclusiveSum(is_inside ? line[first + lane] : 0, before, all);
          if (is_inside) line[first + lane] = total + before;
          total += all;
        } else {
          const auto least = [](Count a, Count b) { return a < b ? a : b; };
          Scan(shared[warp]).InclusiveScan(is_inside ? line[first + lane] : no_bad_slot, before, least, all);
          total = least(total, all);
        }
        __syncwarp();
      }
      if (lane == 0) *(bin < table.bins ? counts + bin : first_bad) = total;
    }
  }
};

template <class Ids>
struct AddEarlierStretches {
  StretchCounts table;
  Ids ids;
  Count* turns;

  __device__ __forceinline__ void operator()(Index slot, Fault*) const {
    if (turns[slot] >= 0)
      turns[slot] += table.of(ids[slot])[static_cast<unsigned>(slot) / table.stretch_slots];
  }
};

template <class Ids>
auto counting_phases(const StretchCounts& table, Ids ids, Count* counts, Count* turns, Count* first_bad) {
  using Add = AddEarlierStretches<Ids>;
  return sequence_of(CountStretches<Ids>{table, ids, turns}, ScanStretches{table, counts, first_bad},
                     ItemPhase<Add>{{table.stretches > 1 ? table.slots : 0, Add{table, ids, turns}}});
}

template <class Id>
auto phases_of(const Processor&, const CountSlots<Id>& task) {
  return counting_phases({task.slots, task.bins, reinterpret_cast<Count*>(task.scratch)}, task.ids,
                         task.counts, task.turns, task.first_bad);
}

/// Enough for fewer slots and bins too.
template <class Id>
Index scratch_bytes_of(const Processor&, const CountSlots<Id>& task) {
  return StretchCounts{task.slots, task.bins, nullptr}.most_counts() * Index{sizeof(Count)};
}

}  // namespace shardwright::detail::cuda
