// SPDX-License-Identifier: MIT
// What a C++17 code base sees of Shardwright: no name of the library, and nothing of C++20.
#pragma once

#include <cstdint>
#include <memory>

namespace engine {

/// Turns a matrix that threads hold by rows into one that they hold by columns.
class Resharder {
 public:
  struct Part {
    std::int64_t first;
    std::int64_t count;
  };

  Resharder(int ranks, std::int64_t rows, std::int64_t columns);
  ~Resharder();

  Part rows_of(int rank) const;
  Part columns_of(int rank) const;

  /// Each rank's thread calls it with its own row-major parts. Errors derive from std::runtime_error.
  void rows_to_columns(int rank, const float* rows, float* columns);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace engine
