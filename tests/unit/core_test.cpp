// SPDX-License-Identifier: MIT
// Runs, shapes, views, overlap and the 16-bit floats.
#include <set>
#include <shardwright/kernels/cuda/table.hpp>

#include <shardwright/shardwright.hpp>
#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/random_layouts.hpp"

namespace {

namespace sw = shardwright;
using namespace sw::detail;
using namespace testing;
using sw::dyn, sw::Mesh, sw::Run, sw::Shape;

std::multiset<Index> indices(const Run& run) {
  std::multiset<Index> all;
  for (Index i = 0; i < run.size(); ++i) all.insert(run.start + i / run.length * run.stride + i % run.length);
  return all;
}

TEST_CASE("the intersection of two runs is exactly their common indices") {
  Dice dice(4);
  const auto random_run = [&] {
    const int length = dice.roll(1, 6);
    return periodic(dice.roll(0, 20), length, length + dice.roll(0, 9), dice.roll(1, 40));
  };
  for (int i = 0; i < 5000; ++i) {
    const Run a = random_run();
    const Run b = random_run();
    std::multiset<Index> expected;
    std::ranges::set_intersection(indices(a), indices(b), std::inserter(expected, expected.end()));
    Runs shared;
    intersect(a, b, shared);
    std::multiset<Index> found;
    for (const Run& run : shared) found.merge(indices(run));
    REQUIRE(found == expected);
  }
}

static_assert(std::is_empty_v<Shape<2, 3>> && std::is_empty_v<Mesh<2, 2>>);
static_assert(Shape<dyn, 8>{5} == Shape<dyn, 8>{5, 8} && Shape<>{}.size() == 1);
static_assert(Mesh<2, dyn>{3}.rank_at({1, 2}) == 5 && Mesh{2, 3}.coordinate(5, 0) == 1);
static_assert(std::is_trivially_copyable_v<sw::View<float, 3>>);

TEST_CASE("bad extents are refused when a shape or a mesh is made") {
  check_mentions(error_of<sw::ShapeError>([] { (void)Shape{3, -1}; }), {"(3, -1)", "negative"});
  check_mentions(error_of<sw::ShapeError>([] { (void)Shape<dyn, 8>{5, 9}; }), {"must be 8"});
  check_mentions(error_of<sw::ShapeError>([] { (void)Mesh{2, 0}; }), {"at least one rank"});
  check_mentions(error_of<sw::LimitError>([] { (void)Mesh{1 << 11, 1 << 10}; }), {"1048576"});
  check_mentions(error_of<sw::LimitError>([] { (void)Mesh{std::int64_t{1} << 32}; }), {"1048576"});
  check_mentions(error_of<sw::UsageError>([] { (void)Mesh{2}.coordinate(2, 0); }), {"no rank 2"});
}

TEST_CASE("the tests' allocation counter sees the library allocate") {
  const long before = allocations;
  const auto runs = sw::local_runs<sw::Sharding<sw::Shard<0>>>(Mesh{2}, Shape{4}, 0, 0);
  CHECK((runs.size() == 1 && allocations > before));
}

TEST_CASE("views slice and permute") {
  std::vector<int> data(24);
  std::iota(data.begin(), data.end(), 0);
  const auto view = sw::make_view(data.data(), Shape<2, 3, 4>{});
  CHECK(view.slice(-1, 1, 2, 2)(1, 2, 1) == 23);
  CHECK(view.permute({2, 0, 1})(3, 1, 0) == 15);
  CHECK(view.slice(1, 3, 0).size() == 0);
  CHECK_THROWS_AS(view.slice(1, 2, 2), sw::ShapeError);
  CHECK_THROWS_AS(view.slice(2, 0, 3, 2), sw::ShapeError);
  CHECK_THROWS_AS(view.slice(3, 0, 1), sw::ShapeError);
  CHECK_THROWS_AS(view.permute({0, 0, 1}), sw::ShapeError);
}

TEST_CASE("two views overlap exactly if they share an element") {
  Dice dice(5);
  std::vector<short> memory(2000);
  int overlapping = 0;
  for (int i = 0; i < 3000; ++i) {
    sw::View<short, 2> views[2];
    std::set<const short*> elements[2];
    for (int v = 0; v < 2; ++v) {
      views[v] = sw::make_view(&memory[1000] + dice.roll(0, 20), Shape{dice.roll(0, 5), dice.roll(1, 5)},
                               {dice.roll(-12, 12), dice.roll(-4, 4)});
      for (Index at = 0; at < views[v].size(); ++at)
        elements[v].insert(&views[v](at / views[v].extent(1), at % views[v].extent(1)));
    }
    const bool shared =
        std::ranges::any_of(elements[0], [&](const short* at) { return elements[1].contains(at); });
    const Footprint first(buffer_of(views[0]), sizeof(short));
    REQUIRE(first.overlaps(Footprint(buffer_of(views[1]), sizeof(short))) == shared);
    if (std::ssize(elements[0]) < views[0].size()) REQUIRE(first.overlaps_itself());
    overlapping += shared ? 1 : 0;
  }
  CHECK((overlapping > 500 && overlapping < 2500));
}

/// Every bit pattern widens to the value that its fields spell, and floats narrow to the nearest, or the even
/// one.
template <class T>
void check_conversions(int fraction_bits, int bias) {
  const auto with_bits = [](int bits) { return bits_as<T>(static_cast<std::uint16_t>(bits)); };
  const auto value_of = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(static_cast<double>(fraction), std::max(exponent, 1) - bias - fraction_bits);
  };
  const int infinity = (2 * bias + 1) << fraction_bits;
  int wrong = 0;
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto midway = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    const bool right = with_bits(bits) == value && with_bits(bits | 0x8000) == -value &&
                       T(value).bits == bits && T(-value).bits == (bits | 0x8000) &&
                       T(midway).bits == bits + bits % 2 && T(std::nextafter(midway, 0.0F)).bits == bits &&
                       T(std::nextafter(midway, INFINITY)).bits == bits + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(static_cast<float>(T(INFINITY)) == INFINITY);
  CHECK(std::isnan(static_cast<float>(T(bits_as<float>(0x7f800001U)))));
  CHECK(std::isnan(static_cast<float>(T(bits_as<float>(0xffffffffU)))));
}

TEST_CASE("Half and BFloat16 convert exactly") {
  check_conversions<sw::Half>(10, 15);
  check_conversions<sw::BFloat16>(7, 127);
  CHECK(static_cast<float>(sw::Half(1e30F)) == INFINITY);
}

TEST_CASE("a GPU's table cuts a row of gigabytes into records that its kernels can count in 32 bits") {
  using namespace shardwright::detail;
  constexpr Index elements = (Index{5} << 29) + 3;
  const Job job{.width = 2, .sources = 1, .targets = 1, .depth = 2, .extent = {elements, 1}};
  alignas(16) std::byte memory[32];
  const Operand operands[] = {{memory, {2}}, {memory + 16, {2}}};
  cuda::TableWriter writer(cuda::JobKind::copy, 0, 256, 1);
  for (Index first = 0; first < elements;) first = writer.add(job, operands, first);

  Index bytes = 0;
  for (const Index* words = writer.table.word; words < writer.table.word + writer.used;) {
    cuda::Record record{};
    std::memcpy(&record, words, sizeof(record));
    const Index* const extents = words + cuda::record_words;
    CHECK(extents[2] == address_of(memory) + bytes);
    CHECK(record.places <= (1U << 30));
    for (const std::uint64_t place : {record.places - 1, record.places, record.places + 4095})
      CHECK((place * record.reciprocal >> record.shift) == place / record.places);
    bytes += extents[0] * record.unit_bytes;
    words = writer.table.word + record.next;
  }
  CHECK(bytes == 2 * elements);
}

}  // namespace
