// SPDX-License-Identifier: MIT
// A C++17 program with threads of its own.
#include <atomic>
#include <numeric>
#include <thread>
#include <vector>

#include "resharder.hpp"

int main() {
  constexpr int ranks = 3;
  constexpr std::int64_t height = 5;
  constexpr std::int64_t width = 7;
  engine::Resharder resharder(ranks, height, width);
  std::atomic<std::int64_t> right{0};

  const auto run_rank = [&](int rank) {
    const auto [first_row, rows] = resharder.rows_of(rank);
    const auto [first_column, columns] = resharder.columns_of(rank);
    std::vector<float> in(static_cast<std::size_t>(rows * width));
    std::iota(in.begin(), in.end(), static_cast<float>(first_row * width));
    std::vector<float> out(static_cast<std::size_t>(height * columns), -1);

    resharder.rows_to_columns(rank, in.data(), out.data());

    auto value = out.begin();
    for (std::int64_t i = 0; i < height; ++i)
      for (std::int64_t j = first_column; j < first_column + columns; ++j)
        right += *value++ == static_cast<float>(i * width + j);
  };
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
  for (std::thread& thread : threads) thread.join();
  return right == height * width ? 0 : 1;
}
