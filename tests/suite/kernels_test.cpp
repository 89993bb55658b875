// SPDX-License-Identifier: MIT
// A back end's kernels on every path: widths, alignments, narrow rows, transposes, fan-out and streaming.
#include <doctest/doctest.h>

#include <shardwright/reshard.hpp>

#include "support/device_data.hpp"
#include "support/random_layouts.hpp"

namespace {

using namespace shardwright::detail;
using testing::Dice;

/// Whether this back end or this run takes only some of the large cases.
bool thinned() { return harness::thinning * testing::sweep_thinning() > 1; }

/// A three-dimensional array with random padding, order of dimensions and alignment.
template <class T>
struct Array {
  std::vector<T> memory;
  Dims strides{3};
  Index first;

  Array(Dice& dice, const Dims& shape) : first(dice.roll(0, 2) == 0 ? 0 : dice.roll(0, 17)) {
    int order[] = {2, 1, 0};
    if (dice.roll(0, 3) == 0) std::swap(order[0], order[dice.roll(1, 2)]);
    Index stride = dice.roll(0, 9) == 0 ? 2 : 1;
    for (const int dim : order) {
      strides[dim] = stride;
      stride *= shape[dim] + (dice.roll(0, 1) == 0 ? 0 : dice.roll(1, 4));
    }
    memory.resize(static_cast<std::size_t>(first + stride));
    const int salt = dice.roll(0, 100);
    for (std::size_t i = 0; i < memory.size(); ++i)
      memory[i] = static_cast<T>(static_cast<float>((i * 7 + static_cast<std::size_t>(salt)) % 41));
  }

  T& at(const Dims& i) {
    return memory[static_cast<std::size_t>(first + i[0] * strides[0] + i[1] * strides[1] +
                                           i[2] * strides[2])];
  }
  Operand operand(const testing::Line& mesh, const Dims& shape,
                  std::vector<shardwright::LocalTensor<T, 1, testing::Line>>& copies) const {
    T* data =
        copies.emplace_back(testing::holding(mesh, shardwright::Shape{memory.size()}, memory)).local().data();
    return operand_of({reinterpret_cast<std::byte*>(data + first), shape, strides}, Box::whole(shape),
                      sizeof(T));
  }
};

/// From sources of `From`.
template <class T, class From = T>
void check_job(const testing::Line& mesh, Dice& dice, const Dims& shape, int source_count) {
  constexpr bool converts = !std::is_same_v<T, From>;
  std::vector<Array<From>> sources;
  std::vector<Array<T>> targets;
  for (int i = 0; i < source_count; ++i) sources.emplace_back(dice, shape);
  for (int i = dice.roll(1, 3); i > 0; --i) targets.emplace_back(dice, shape);
  if constexpr (converts)
    for (From& value : sources[0].memory)
      value = static_cast<From>(static_cast<float>(value) / 7);  // so that it must be rounded
  std::vector<Array<T>> expected = targets;
  Dims at{3};
  do {
    float total = 0;
    for (Array<From>& source : sources) total += static_cast<float>(source.at(at));
    for (Array<T>& target : expected) target.at(at) = static_cast<T>(total);
  } while (next_position(at, shape));

  std::vector<shardwright::LocalTensor<From, 1, testing::Line>> originals;
  std::vector<shardwright::LocalTensor<T, 1, testing::Line>> copies;
  JobList jobs;
  jobs.open(job_between(Box::whole(shape), element_type<From>, element_type<T>,
                        source_count == 0   ? Combine::zero
                        : source_count == 1 ? Combine::copy
                                            : Combine::reduce));
  for (Array<From>& source : sources) jobs.add_source(source.operand(mesh, shape, originals));
  for (Array<T>& target : targets) jobs.add_target(target.operand(mesh, shape, copies));
  jobs.close();
  using A = std::conditional_t<converts, Converting, Arithmetic<T, Op::sum>>;
  mesh.backend().template launch<A>(jobs.batch(0, 1), mesh.backend().default_stream());
  for (std::size_t i = 0; i < targets.size(); ++i)
    REQUIRE_MESSAGE((testing::read(mesh, copies[i].local()) == expected[i].memory), text({shape}));
}

TEST_CASE_TEMPLATE("copies, fills and sums write their targets and nothing else", T, std::uint8_t,
                   shardwright::Half, shardwright::BFloat16, float, double) {
  harness::launch(shardwright::Mesh{1}, [](const testing::Line& mesh) {
    Dice dice(7 + 10 * testing::sweep_turn(testing::sweep_thinning()));
    for (int i = 0; i < 1500 / testing::sweep_thinning(); ++i) {
      const int columns = i % 3 == 0 ? 1 << dice.roll(0, 5) : dice.roll(1, 300);
      check_job<T>(mesh, dice, make_dims(dice.roll(1, 3), dice.roll(1, i % 8 == 0 ? 140 : 9), columns),
                   dice.roll(0, 3));
    }
  });
}

TEST_CASE_TEMPLATE("conversions round each total once, and write their targets and nothing else", T,
                   shardwright::Half, shardwright::BFloat16, shardwright::Float8E4M3) {
  harness::launch(shardwright::Mesh{1}, [](const testing::Line& mesh) {
    Dice dice(9 + 10 * testing::sweep_turn(testing::sweep_thinning()));
    using Other = std::conditional_t<sizeof(T) == 1, double, shardwright::Float8E5M2>;
    for (int i = 0; i < 400 / testing::sweep_thinning(); ++i) {
      const Dims shape = make_dims(dice.roll(1, 3), dice.roll(1, i % 8 == 0 ? 140 : 9),
                                   dice.roll(1, i % 8 == 1 ? 1100 : 300));
      check_job<T, float>(mesh, dice, shape, dice.roll(1, 3));
      if (i % 4 == 1) check_job<float, T>(mesh, dice, shape, dice.roll(1, 3));
      if (i % 4 == 2) check_job<T, Other>(mesh, dice, shape, dice.roll(1, 3));
    }
    if (thinned()) return;
    for (const int terms : {1, 1, 2}) {
      check_job<T, float>(mesh, dice, make_dims(1, host::Tuning::stream_from_bytes / 2 / 1000 + 1, 1000),
                          terms);
      check_job<float, T>(mesh, dice, make_dims(1, host::Tuning::stream_from_bytes / 4 / 1000 + 1, 1000),
                          terms);
    }
  });
}

TEST_CASE_TEMPLATE("transposes of several tiles, aligned or not", T, std::uint8_t, shardwright::Half, float,
                   double) {
  harness::launch(shardwright::Mesh{1}, [](const testing::Line& mesh) {
    std::vector<std::pair<int, int>> shapes{{272, 144}, {16, 304}, {131, 257}};
    if (!thinned())
      for (const int rows : {1024, 1001})  // too large for the cache, with rows on its lines and off them
        shapes.emplace_back(rows, static_cast<int>(host::Tuning::stream_from_bytes / sizeof(T)) / rows + 3);
    for (const auto& [rows, columns] : shapes) {
      std::vector<T> values(static_cast<std::size_t>(rows) * static_cast<std::size_t>(columns));
      std::vector<T> expected = values;
      for (int i = 0; i < rows * columns; ++i)
        expected.begin()[i % columns * rows + i / columns] = values.begin()[i] =
            static_cast<T>(static_cast<float>(i % 251));
      const auto in = testing::holding(mesh, shardwright::Shape{rows, columns}, values);
      auto out = testing::filled(mesh, shardwright::Shape{columns, rows}, T());
      shardwright::pad_tensor<0>(mesh, in.local().permute({1, 0}), out.local());
      CHECK(testing::read(mesh, out.local()) == expected);
    }
  });
}

TEST_CASE("a reduction of hundreds of terms") {
  harness::launch(shardwright::Mesh{1}, [](const testing::Line& mesh) {
    Dice dice(11);
    for (const int terms : {100, 900}) check_job<float>(mesh, dice, make_dims(1, 2, 70), terms);
  });
}

TEST_CASE("outputs too large for the cache") {
  harness::launch(shardwright::Mesh{1}, [](const testing::Line& mesh) {
    Dice dice(8);
    const int step = thinned() ? 7 : 1;
    for (auto i = static_cast<int>(testing::sweep_turn(step)); i < 36; i += step) {
      const Index columns = i % 4 == 0 ? 4 : i % 4 == 1 ? 1024 : dice.roll(60, 900);
      check_job<float>(mesh, dice, make_dims(1, host::Tuning::stream_from_bytes / 4 / columns + 1, columns),
                       i % 3);
    }
  });
}

}  // namespace
