// SPDX-License-Identifier: MIT
// The heat equation on a cylinder, with a nine-point stencil. The rim is held at 0, and the columns go round.
// Each rank updates its inner cells while the ghosts travel, and then those at its edges.
#include <cmath>
#include <cstdio>
#include <shardwright/halo.hpp>
#include <vector>

namespace sw = shardwright;
using Tiles = sw::Sharding<sw::Shard<0>, sw::Shard<1>>;
using Field = sw::View<double, 2>;

constexpr std::int64_t rows = 31, columns = 20;
constexpr int steps = 25;

double initial(std::int64_t row, std::int64_t column) { return std::sin(static_cast<double>(row * column)); }

/// `near(down, right)` is the value so far from the cell.
double updated(const auto& near) {
  const double sides = near(-1, 0) + near(1, 0) + near(0, -1) + near(0, 1);
  const double corners = near(-1, -1) + near(-1, 1) + near(1, -1) + near(1, 1);
  return near(0, 0) + (4 * sides + corners - 20 * near(0, 0)) / 32;
}

std::vector<double> solve_serially() {
  std::vector<double> values(rows * columns);
  const Field field = sw::make_view(values.data(), sw::Shape{rows, columns});
  for (std::int64_t i = 0; i < field.size(); ++i)
    field(i / columns, i % columns) = initial(i / columns, i % columns);
  for (int step = 0; step < steps; ++step) {
    std::vector<double> next;
    next.reserve(static_cast<std::size_t>(field.size()));
    for (std::int64_t i = 0; i < field.size(); ++i)
      next.push_back(updated([&](int down, int right) {
        const std::int64_t row = i / columns + down;
        return row < 0 || row >= rows ? 0 : field(row, (i + right + columns) % columns);
      }));
    std::ranges::copy(next, values.begin());
  }
  return values;
}

/// Writes this rank's tile of the `result`.
template <class Device>
void solve(const Device& mesh, Field result) {
  const sw::Shape shape{rows, columns};
  auto halo = sw::prepare_halo<double, Tiles>(mesh, shape,
                                              {.before = {1, 1}, .after = {1, 1}, .periodic = {false, true}});
  sw::LocalTensor<double, 2, Device> now(mesh, halo.padded_shape());
  sw::LocalTensor<double, 2, Device> next(mesh, halo.padded_shape());

  const sw::Run down = sw::local_runs<Tiles>(mesh.grid(), shape, mesh.rank(), 0)[0].global;
  const sw::Run across = sw::local_runs<Tiles>(mesh.grid(), shape, mesh.rank(), 1)[0].global;
  const auto for_cells = [&](const auto& visit) {
    for (std::int64_t i = 1; i <= down.length; ++i)
      for (std::int64_t j = 1; j <= across.length; ++j) visit(i, j);
  };
  const auto update = [&](bool edges) {
    for_cells([&](std::int64_t i, std::int64_t j) {
      if (edges == (i == 1 || i == down.length || j == 1 || j == across.length))
        next.local()(i, j) = updated([&](int di, int dj) { return now.local()(i + di, j + dj); });
    });
  };

  for_cells([&](auto i, auto j) { now.local()(i, j) = initial(down.start + i - 1, across.start + j - 1); });
  for (int step = 0; step < steps; ++step) {
    auto ghosts = halo.start(now.local());
    update(false);
    ghosts.wait();
    update(true);
    std::swap(now, next);
  }
  for_cells([&](auto i, auto j) { result(down.start + i - 1, across.start + j - 1) = now.local()(i, j); });
}

int main() {
  std::vector<double> result(rows * columns);
  const Field field = sw::make_view(result.data(), sw::Shape{rows, columns});
  sw::threads::launch(sw::Mesh{2, 3}, [&](auto& mesh) { solve(mesh, field); }, {.background_progress = true});
  const std::vector<double> expected = solve_serially();
  int wrong = 0;
  for (std::size_t i = 0; i < result.size(); ++i) wrong += std::abs(result[i] - expected[i]) < 1e-14 ? 0 : 1;
  std::printf("%d of %zu cells differ from the serial run's\n", wrong, result.size());
  return wrong == 0 ? 0 : 1;
}
