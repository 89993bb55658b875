// SPDX-License-Identifier: MIT
// A sort for code that every program contains. Unlike std::sort, it compiles quickly.
#pragma once

#include <utility>

namespace shardwright::detail {

/// By `key(value)`, in place.
template <class T>
void shell_sort(T* values, int count, const auto& key) {
  for (int gap = count / 2; gap > 0; gap = gap == 2 ? 1 : gap * 3 / 7)
    for (int next = gap; next < count; ++next)
      for (int at = next; at >= gap && key(values[at]) < key(values[at - gap]); at -= gap)
        std::swap(values[at], values[at - gap]);
}

}  // namespace shardwright::detail
