// SPDX-License-Identifier: MIT
// The kernels that convert between float types which are known only at run time, and scale blocks of them.
// All threads of a block take the same branch for a type.
#pragma once

#include "shardwright/core/block_scales.hpp"
#include "shardwright/kernels/cuda/kernels.cuh"

namespace shardwright::detail::cuda {

inline constexpr int converted_lanes = 4;

template <int Lanes, int Count>
__device__ __forceinline__ void load_floats(Totals<float, Lanes> (&values)[Count], const FlatTile& tile,
                                            const Items<Count>& items, int operand, Format format) {
  with_format<false>(format, [&]<class T>(T) {
    Pack<T, Lanes> packs[Count];
    load_units<(Lanes > 1)>(packs, items, addresses<T, Lanes>(tile, items, operand));
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = widen<T, Lanes>(packs[i]);
  });
}

/// Sums of any type but double.
template <int Lanes, int Count>
__device__ __forceinline__ void convert_items(const FlatTile& tile, const Items<Count>& items) {
  const Conversion& rule = tile.conversion();
  const int sources = tile.record().sources;
  Totals<float, Lanes> totals[Count];
  const auto for_totals = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < Count * Lanes; ++i) visit(totals[i / Lanes].at[i % Lanes], i);
  };
  if (sources > 0) {
    load_floats(totals, tile, items, 0, rule.from);
  } else {
    if (rule.accumulates) return;
    for_totals([&](float& total, int) { total = identity<float>(tile.record().combine == Combine::one); });
  }
#pragma unroll 1
  for (int term = 1; tile.record().combine == Combine::reduce; ++term) {
    if (term == sources) {
      if (const int divisor = tile.record().divisor; divisor != 1)
        for_totals([&](float& total, int) { total = divide(total, divisor); });
      if (const auto factor = static_cast<float>(rule.factor); factor != 1)
        for_totals([&](float& total, int) { total = __fmul_rn(total, factor); });
    }
    if (term == sources + (rule.accumulates ? 1 : 0)) break;
    Totals<float, Lanes> values[Count];
    load_floats(values, tile, items, term, term < sources ? rule.from : rule.to);
    for_totals([&](float& total, int i) { total = __fadd_rn(total, values[i / Lanes].at[i % Lanes]); });
  }
  with_format<false>(rule.to, [&]<class T>(T) {
    Pack<T, Lanes> results[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) results[i] = narrow<T, Lanes>(totals[i]);
#pragma unroll 1
    for (int operand = sources; operand < tile.operands(); ++operand)
      store_units(results, items, addresses<T, Lanes>(tile, items, operand));
  });
}

template <int Words>
__global__ void __launch_bounds__(most_threads, 2)
    convert_kernel(const __grid_constant__ Table<Words> table, Fault*,
                   const __grid_constant__ Handshake call) {
  for_each_turn<converted_lanes, 4>(
      table, call,
      [](const FlatTile& tile, Index target) { return target * (4 >> tile.record().unit_bytes / 2); },
      []<int Lanes>(const FlatTile& tile, const Items<items_in_flight>& items,
                    std::integral_constant<int, Lanes>) { convert_items<Lanes>(tile, items); });
}

__device__ __forceinline__ double load_float(Format format, Index address) {
  return with_format(format,
                     [&]<class T>(T) -> double { return widen<T, 1>(load_global<T>(address)).at[0]; });
}
__device__ __forceinline__ void store_float(Format format, Index address, double value) {
  with_format(format, [&]<class T>(T) {
    if constexpr (std::is_class_v<T>) {
      store_global(address, narrow<T, 1>({round_to_odd(value)}));
    } else {
      store_global(address, static_cast<T>(value));
    }
  });
}

/// All other conversions, an element at a time.
template <int Words>
__global__ void __launch_bounds__(most_threads, 2)
    convert_each_kernel(const __grid_constant__ Table<Words> table, Fault*,
                        const __grid_constant__ Handshake call) {
  for (Index number = enter(call) ? blockIdx.x : table.tiles; number < table.tiles; number += gridDim.x) {
    const FlatTile tile(table.word, number);
    const Conversion& rule = tile.conversion();
    const int sources = tile.record().sources;
#pragma unroll 1
    for (int turn = 0; turn < tile.record().turns * items_in_flight; ++turn) {
      const auto own = tile.items<1>(turn);
      if (!own.has(0) || (sources == 0 && rule.accumulates)) break;
      const auto place = [&](int operand) { return tile.window(operand).at(own.column[0], own.row[0]); };
      const double total = sources == 0 ? identity<double>(tile.record().combine == Combine::one)
                                        : converted_total(rule, sources, tile.record().divisor,
                                                          [&](int operand, Format format) {
                                                            return load_float(format, place(operand));
                                                          });
#pragma unroll 1
      for (int operand = sources; operand < tile.operands(); ++operand)
        store_float(rule.to, place(operand), total);
    }
  }
  leave(call);
}

template <std::same_as<Converting> A>
cudaError_t run_conversions(A, const Processor& processor, const Batch& batch) {
  constexpr int small = std::same_as<A, Converting> ? small_table_words : 0;
  constexpr int large = std::same_as<A, Converting> ? large_table_words : 0;
  bool has_vectors = true;
  for (const Job& job : batch.jobs)
    has_vectors = has_vectors && !job.conversion.has_doubles() && job.conversion.reduction == Op::sum;
  const LaunchShape& shape = processor.tuning.sum;
  return has_vectors ? run_jobs<JobKind::reduce, convert_kernel<small>, convert_kernel<large>>(
                           processor, shape, batch, 0, converted_lanes)
                     : run_jobs<JobKind::reduce, convert_each_kernel<large>, convert_each_kernel<large>>(
                           processor, shape, batch, 0, 1);
}

/// A warp for each block.
template <std::same_as<ScaleBlocks> Task>
__global__ void __launch_bounds__(most_threads, 2)
    scale_blocks_kernel(const __grid_constant__ Task task, Fault*) {
  for (Index number = first_thread() / 32; number < task.count; number += all_threads() / 32) {
    const ScaleBlocks::Block block = task.block(number);
    const auto for_elements = [&](const auto& visit) {
#pragma unroll 1
      for (Index row = 0; row < block.rows; ++row) {
#pragma unroll 1
        for (Index column = threadIdx.x % 32; column < block.columns; column += 32) {
          const auto in = [&](ScaleBlocks::Array array) {
            return reinterpret_cast<Index>(block.data[array]) + row * task.row_stride(array) +
                   column * task.column_stride(array);
          };
          visit(static_cast<float>(load_float(task.quantizes ? task.float_format : task.value_format,
                                              task.quantizes ? in(Task::floats) : in(Task::values))),
                task.quantizes ? in(Task::values) : in(Task::floats));
        }
      }
    };
    const auto place = reinterpret_cast<Index>(block.data[Task::scales]);
    float scale;
    if (task.quantizes) {
      int largest = 0;
      for_elements([&](float value, Index) {
        const int size = __float_as_int(value) & INT32_MAX;
        if (size > largest && size <= infinity_bits) largest = size;
      });
#pragma unroll
      for (int distance = 16; distance > 0; distance /= 2)
        largest = static_cast<int>(greater(largest, __shfl_xor_sync(~0U, largest, distance)));
      scale = task.scale_for(largest);
      if (threadIdx.x % 32 == 0) store_global(place, scale);
    } else {
      scale = load_global<float>(place);
    }
    for_elements([&](float value, Index to) {
      store_float(task.quantizes ? task.value_format : task.float_format, to,
                  task.quantizes ? quotient(value, scale) : __fmul_rn(value, scale));
    });
  }
}

template <std::same_as<ScaleBlocks> Task>
cudaError_t perform(const Processor& processor, const Task& task) {
  return launch<scale_blocks_kernel<Task>>(processor, ceil_div(task.count, most_threads / 32), most_threads,
                                           task);
}

}  // namespace shardwright::detail::cuda
