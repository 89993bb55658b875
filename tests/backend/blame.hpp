// SPDX-License-Identifier: MIT
// Whom errors name, on a back end whose ranks are threads that see whom their peers wait for.
#pragma once

#include <atomic>
#include <shardwright/shardwright.hpp>

#include "support/checks.hpp"

namespace testing {

/// `launch(grid, body)` runs the ranks and rethrows the first cause.
template <class Launch>
void check_blame(const Launch& launch) {
  namespace sw = shardwright;
  using namespace std::chrono_literals;
  const sw::Options impatient{.timeout = 500ms};

  // The error of a 2x2 mesh on which `work(mesh, row, column)` fails. A rank that returns stays until then.
  const auto error = [&](const auto& work) {
    std::atomic<bool> over{false};
    return error_of<sw::Error>([&] {
      launch(sw::Mesh{2, 2}, [&](const auto& mesh) {
        const auto row = mesh.template submesh<1>();
        const auto column = mesh.template submesh<0>();
        sw::barrier(mesh);
        try {
          work(mesh, row, column);
        } catch (const sw::Error&) {
          over = true;
          throw;
        }
        while (!over) std::this_thread::sleep_for(1ms);
      });
    });
  };

  check_mentions(error([&](const auto& mesh, const auto& row, const auto&) {
                   if (mesh.rank() == 2) sw::barrier(row.with_options(impatient));
                 }),
                 {"rank 2 waits for rank 3, which has not come in 500 ms"});
  check_mentions(error([&](const auto& mesh, const auto& row, const auto& column) {
                   if (mesh.rank() == 0) sw::barrier(column.with_options(impatient));
                   if (mesh.rank() == 2) sw::barrier(row);
                 }),
                 {"rank 0 waits for rank 2, which waits for rank 3, which has not come"});
  // A rank that has waited, and has then gone on, is itself the one that does not come.
  check_mentions(error([&](const auto& mesh, const auto& row, const auto& column) {
                   if (mesh.rank() == 3) std::this_thread::sleep_for(20ms);
                   sw::barrier(row);
                   if (mesh.rank() == 0) sw::barrier(column.with_options(impatient));
                 }),
                 {"rank 0 waits for rank 2, which has not come"});
  check_mentions(
      error([&](const auto& mesh, const auto& row, const auto& column) {
        if (mesh.rank() == 0) sw::barrier(row.with_options(impatient));
        if (mesh.rank() != 0) sw::barrier(mesh.rank() == 3 ? row : column);
      }),
      {"rank 0 waits for rank 1, which waits for rank 3, which waits for rank 2, which waits for rank 0."});
  check_mentions(error([&](const auto& mesh, const auto& row, const auto&) {
                   int values[3] = {};
                   if (mesh.rank() >= 2) sw::all_reduce(row, sw::make_view(values, sw::Shape{mesh.rank()}));
                 }),
                 {"disagree", "rank 2 calls", "rank 3 calls"});
}

}  // namespace testing
