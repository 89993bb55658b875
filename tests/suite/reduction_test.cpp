// SPDX-License-Identifier: MIT
// What reductions give, to the bit, for each element type.
#include <complex>
#include <limits>

#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Shape;

/// Reduces `terms[r]` from each rank r, repeated to lengths that take both vector and scalar paths.
template <class Reduction, class T>
void check_reduces(const std::vector<T>& terms, const auto& is_right) {
  harness::launch(Mesh{terms.size()}, [&](const Line& mesh) {
    for (const int count : {1, 64, 1031}) {
      auto x = filled(mesh, Shape{count}, terms[static_cast<std::size_t>(mesh.rank())]);
      sw::all_reduce<Reduction>(mesh, x.local());
      const std::vector<T> result = read(mesh, x.local());
      CHECK(std::all_of(result.begin(), result.end(), is_right));
    }
  });
}

template <class Reduction, class T>
void check_gives(const std::vector<T>& terms, T expected) {
  check_reduces<Reduction>(terms, [&](T value) { return value == expected; });
}

TEST_CASE_TEMPLATE("all five reductions", T, float, double, sw::Half, sw::BFloat16, std::int8_t,
                   std::uint16_t, std::int32_t, std::uint64_t) {
  const std::vector<T> terms{T(2), T(7), T(3)};
  check_gives<sw::Sum>(terms, T(12));
  check_gives<sw::Avg>(terms, T(4));
  check_gives<sw::Max>(terms, T(7));
  check_gives<sw::Min>(terms, T(2));
  check_gives<sw::Product>(terms, T(42));
}

TEST_CASE_TEMPLATE("complex numbers", T, std::complex<float>, std::complex<double>) {
  const std::vector<T> terms{{1, 2}, {3, -4}};
  check_gives<sw::Sum>(terms, T(4, -2));
  check_gives<sw::Avg>(terms, T(2, -1));
  check_gives<sw::Product>(terms, T(11, 2));
}

TEST_CASE("integers wrap, and their average rounds towards zero") {
  check_gives<sw::Sum, std::int8_t>({100, 100}, -56);
  check_gives<sw::Sum, std::int32_t>({INT32_MAX, 1}, INT32_MIN);
  check_gives<sw::Product, std::uint16_t>({65535, 65535}, 1);
  check_gives<sw::Avg, std::int32_t>({-3, -4}, -3);
  check_gives<sw::Avg, std::uint64_t>({UINT64_MAX - 1, 0}, UINT64_MAX / 2);
  check_gives<sw::Min, std::int8_t>({-128, 127}, -128);
}

TEST_CASE_TEMPLATE("Max and Min keep a NaN from any rank", T, float, sw::BFloat16) {
  for (std::size_t rank = 0; rank < 3; ++rank) {
    std::vector<T> terms{T(1), T(2), T(0)};
    terms[rank] = T(std::numeric_limits<float>::quiet_NaN());
    const auto is_nan = [](T value) { return std::isnan(static_cast<float>(value)); };
    check_reduces<sw::Max>(terms, is_nan);
    check_reduces<sw::Min>(terms, is_nan);
  }
}

TEST_CASE("terms are reduced in rank order, and converted once") {
  const harness::Demand ordered(harness::demands.ordered_reductions);
  check_gives<sw::Sum, float>({1e8F, 1, -1e8F}, 0);
  check_gives<sw::Sum, float>({1e8F, -1e8F, 1}, 1);
  check_gives<sw::Sum>({sw::BFloat16(256), sw::BFloat16(1), sw::BFloat16(1)}, sw::BFloat16(258));
  check_gives<sw::Avg>({sw::Half(60000), sw::Half(60000)}, sw::Half(60000));
  check_gives<sw::Avg>({sw::BFloat16(1), sw::BFloat16(2)}, sw::BFloat16(1.5F));
}

TEST_CASE("two Partial axes are reduced in row-major order") {
  const harness::Demand ordered(harness::demands.ordered_reductions);
  harness::launch(Mesh{2, 2}, [](const auto& mesh) {
    auto x = sw::make_tensor<float, Sharding<Partial, Partial>>(mesh, Shape{9});
    write(mesh, x.local(), Floats(9, Floats{1e8F, 1, -1e8F, 3}[static_cast<std::size_t>(mesh.rank())]));
    CHECK(read(mesh, sw::full_tensor(x).local()) == Floats(9, 3));
  });
}

TEST_CASE("the average of one rank copies every element") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    auto x = holding(mesh, Shape{4097}, counting<float>(4097));
    auto y = filled(mesh, Shape{4097}, -1.0F);
    sw::all_reduce<sw::Avg>(mesh, x.local(), y.local());
    CHECK(read(mesh, y.local()) == counting<float>(4097));
    auto a = filled(mesh, Shape{8193}, sw::BFloat16(3));
    auto b = filled(mesh, Shape{8193}, sw::BFloat16(0));
    sw::all_reduce<sw::Avg>(mesh, a.local(), b.local());
    CHECK(read(mesh, b.local()).back() == 3);
  });
}

TEST_CASE("changing the kind of Partial keeps the value") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto x = sw::make_tensor<float, Sharding<Partial>>(mesh, Shape{1});
    write(mesh, x.local(), {mesh.rank() == 0 ? 1.0F : 3.0F});
    const auto averaged = sw::redistribute<Sharding<PartialOf<sw::Avg>>>(x);
    CHECK(read(mesh, averaged.local()) == Floats{4});
    CHECK(read(mesh, sw::full_tensor(averaged).local()) == Floats{4});
  });
}

TEST_CASE_TEMPLATE("a negative zero becomes terms whose sum is a negative zero", T, float, sw::Half,
                   std::complex<float>) {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    T zero = static_cast<T>(-0.0F);
    if constexpr (sw::detail::ComplexLike<T>) zero.imag(-0.0F);
    auto zeros = filled(mesh, Shape{70}, zero);
    const auto terms =
        sw::redistribute<Sharding<Partial>>(sw::from_local<Sharding<R>>(mesh, Shape{70}, zeros.local()));
    const auto sums = sw::full_tensor(terms);
    for (const T& sum : read(mesh, sums.local()))
      CHECK(std::ranges::equal(std::as_bytes(std::span(&sum, 1)), std::as_bytes(std::span(&zero, 1))));
  });
}

TEST_CASE_TEMPLATE("an integer becomes terms without rounding", Planner, sw::Direct, sw::Stepwise) {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    auto seven = filled(mesh, Shape{1}, 7);
    const auto terms = sw::redistribute<Sharding<Partial>, Planner>(
        sw::from_local<Sharding<R>>(mesh, Shape{1}, seven.local()));
    CHECK(read(mesh, terms.local()) == std::vector{mesh.rank() == 0 ? 7 : 0});
    CHECK(read(mesh, sw::full_tensor(terms).local()) == std::vector{7});
  });
}

TEST_CASE_TEMPLATE("any trivially copyable type moves", T, std::array<char, 3>, std::array<std::int32_t, 3>,
                   std::array<double, 25>) {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    std::vector<T> values(35);
    for (std::size_t i = 0; i < values.size(); ++i) values[i].fill(static_cast<typename T::value_type>(i));
    auto whole = holding(mesh, Shape{5, 7}, values);
    const auto columns = sw::redistribute<Sharding<S1>>(sw::distribute<Sharding<S0>>(mesh, whole.local()));
    CHECK(read(mesh, sw::full_tensor(columns).local()) == values);
  });
}

}  // namespace
