// SPDX-License-Identifier: MIT
// The task in the backward pass of a combine.
#pragma once

#include "shardwright/core/row_tasks.hpp"

namespace shardwright::detail {

/// For each row below `*used`: its dot product with the row of `values`, and then the row times its weight.
/// Column c is added to partial sum `c % partial_sums`, and the upper half of those to the lower until one is
/// left.
template <class T>
struct WeighRows {
  static constexpr int partial_sums = 256;

  Index most_rows = 0;
  const std::int32_t* used = nullptr;
  Index columns = 0;
  RowArray gradients;
  RowArray values;
  const Accumulator<T>* weights = nullptr;
  Accumulator<T>* dots = nullptr;
};

}  // namespace shardwright::detail
