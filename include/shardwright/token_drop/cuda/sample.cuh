// SPDX-License-Identifier: MIT
// Draws kept tokens, with a block for each row and a thread for each group of its tokens.
#pragma once

#include <cub/block/block_scan.cuh>

#include "shardwright/token_drop/cuda/check.cuh"
#include "shardwright/token_drop/selection.hpp"

namespace shardwright::detail::cuda {

/// A thread keeps its first group in registers; in a longer row it works the others out again at each toss.
template <class I, int Threads>
__global__ void __launch_bounds__(Threads)
    sample_tokens_kernel(const __grid_constant__ SampleTokens<I> task, Fault* fault) {
  using Scan = cub::BlockScan<int, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage shared;
  const auto count_before = [&](int own, int& total) {
    int before = 0;
    __syncthreads();
    Scan(shared).ExclusiveSum(own, before, total);
    return before;
  };

  const Index step = step_of(task, fault);
  const Index groups = ceil_div(task.indices.length, group_tokens);
  Coins<OneLane> coins(task.seed, step);
  for (Index number = blockIdx.x; step >= 0 && number < task.indices.rows(); number += gridDim.x) {
    coins.move_to(task, number);
    Selection selection{task.indices.length, task.indices.count};
    Groups<OneLane> own;
    for (;; selection = selection.next_attempt(task.indices.count)) {
      own.replay(threadIdx.x, selection, coins);
      while (!selection.has_finalists() && selection.tosses < task.most_tosses) {
        coins.toss(selection.next_toss(), &own);
        int heads = own.heads();
        for (Index group = threadIdx.x + Threads; group < groups; group += Threads)
          heads += replayed_heads(group, selection, coins);
        int total = 0;
        count_before(heads, total);
        own.settle(selection.judge(total));
      }
      if (selection.has_finalists()) break;
    }

    const IndexRow<I> row = task.indices.row(number);
    const Finalists finalists(selection, coins);
    for (Index first = 0, passed = 0, written = 0; first < groups; first += Threads) {
      if (first > 0) own.replay(first + threadIdx.x, selection, coins);
      int total = 0;
      const int lower = OneLane::ones(own.undecided(0));
      const Index finalist = passed + count_before(lower + OneLane::ones(own.undecided(1)), total);
      passed += total;
      const std::uint64_t kept[] = {own.kept(0) | finalists.kept_of(own.undecided(0), finalist),
                                    own.kept(1) | finalists.kept_of(own.undecided(1), finalist + lower)};
      Index position = written + count_before(OneLane::ones(kept[0]) + OneLane::ones(kept[1]), total);
      written += total;
#pragma unroll
      for (int word = 0; word < 2; ++word)
        for (std::uint64_t bits = kept[word]; bits != 0; bits &= bits - 1)
          row[position++] = static_cast<I>((first + threadIdx.x) * group_tokens + word * 64 +
                                           __ffsll(static_cast<long long>(bits)) - 1);
    }
  }
}

template <class I>
cudaError_t perform(const Processor& processor, const SampleTokens<I>& task) {
  const Index rows = task.indices.rows();
  return task.indices.length <= 32 * group_tokens
             ? launch<sample_tokens_kernel<I, 32>>(processor, rows, 32, task)
             : launch<sample_tokens_kernel<I, most_threads>>(processor, rows, most_threads, task);
}

}  // namespace shardwright::detail::cuda
