// SPDX-License-Identifier: MIT
// Types on the way of a reshard: conversions, scaled and accumulated sums, and 8-bit floats with scales.
#include "support/checks.hpp"
#include "support/float_types.hpp"
#include "support/random_layouts.hpp"
#include "support/thinning.hpp"
#include "support/typed_move.hpp"

namespace conversion_test {

using namespace testing;
using sw::Mesh, sw::Shape, sw::DynLayout, sw::DynView, sw::parse_layout;
using Values = std::vector<double>;
using Extents = std::vector<std::int64_t>;
using Call = sw::Reshard<Line, sw::Reduce<float, sw::Avg>, sw::Reduce<float, sw::Max>,
                         sw::Reduce<sw::BFloat16>, sw::Reduce<double>>;

/// The row-major numbers of a rank's elements in a matrix.
Extents positions(const DynLayout& layout, const Extents& shape, int rank) {
  const auto& placed = sw::detail::Inside::of(layout);
  if (!layout.has(rank)) return {};
  return reference::positions(placed.layout, sw::detail::make_dims(shape[0], shape[1]),
                              placed.position_of(rank));
}

/// One rank's views of a list, and what its outputs must become.
class Trial {
 public:
  sw::ReshardList list;

  explicit Trial(const Line& mesh) : mesh_(mesh) {}

  Values part(const DynLayout& layout, const Extents& shape, const auto& value) const {
    Values values;
    for (const std::int64_t at : positions(layout, shape, mesh_.rank())) values.push_back(value(at));
    return values;
  }
  void add_input(const FloatType& type, const Values& values) { inputs_.push_back(view_of(type, values)); }
  void add_output(const std::string& name, const FloatType& type, const Values& expected,
                  const Values& before = {}) {
    outputs_.push_back(view_of(type, before.empty() ? Values(expected.size(), 7) : before));
    expected_.push_back({name, &type, expected, memory_.size() - 1});
  }

  void check(bool starts, const sw::ReshardConfig& config = {}) {
    Call call(mesh_, list, config);
    if (starts) {
      for (auto request = call.start(inputs_, outputs_); !request.test();) std::this_thread::yield();
    } else {
      call(inputs_, outputs_);
    }
    for (const auto& [name, type, values, memory] : expected_) {
      const std::string difference = type->difference(read(mesh_, memory_[memory].local()), values);
      CHECK_MESSAGE(difference.empty(), name, ": ", difference);
    }
  }

 private:
  struct Expected {
    std::string name;
    const FloatType* type;
    Values values;
    std::size_t memory;
  };

  DynView view_of(const FloatType& type, const Values& values) {
    const std::vector<std::byte> bytes = type.bytes_of(values);
    return std::span(memory_.emplace_back(holding(mesh_, Shape{bytes.size()}, bytes)).local().data(),
                     bytes.size());
  }

  const Line& mesh_;
  std::vector<sw::LocalTensor<std::byte, 1, Line>> memory_;
  std::vector<DynView> inputs_;
  std::vector<DynView> outputs_;
  std::vector<Expected> expected_;
};

/// Ties of every type and their neighbours, subnormals, what overflows, infinities and NaN.
Values hard_values() {
  Values values{0, NAN, INFINITY, 1, 1.01171875, 2.5, 1.00390625, 1e-50, 1e50};
  for (const FloatType* type : float_types) {
    const double ulp = std::ldexp(1.0, 1 - type->digits);
    const double least = std::ldexp(ulp, type->least_exponent);
    for (const double tie : {1 + ulp / 2, 1 + 3 * ulp / 2, least / 2, 3 * least / 2, type->largest,
                             type->largest + std::ldexp(ulp / 2, std::ilogb(type->largest))})
      for (const double nudge : {0.0, 0x1p-40, -0x1p-40, 0x1p-20, -0x1p-20})
        values.push_back(tie * (1 + nudge));
  }
  for (std::size_t i = values.size(); i > 0; --i) values.push_back(-values[i - 1]);
  return values;
}

TEST_CASE("every float type arrives as every other, rounded once to nearest even") {
  const Values values = hard_values();
  const Extents shape{3, std::ssize(values)};
  // The second is a broadcast, which its receivers pass on.
  for (const bool from_one : {false, true}) {
    harness::launch(Mesh{4}, [&](const Line& mesh) {
      const DynLayout from = from_one ? parse_layout({1}, "S0", {2}) : parse_layout({4}, "S1");
      const DynLayout to = parse_layout({4}, "R");
      Trial trial(mesh);
      for (const FloatType* one : float_types) {
        for (const FloatType* other : float_types) {
          const auto value = [&](std::int64_t at) {
            return one->round(values[static_cast<std::size_t>(at % shape[1])]);
          };
          trial.list.add(one->name + " as " + other->name, shape, one->element, from, to, other->element);
          trial.add_input(*one, trial.part(from, shape, value));
          trial.add_output(one->name + " as " + other->name, *other, trial.part(to, shape, value));
        }
      }
      trial.check(false);
    });
  }
}

TEST_CASE("a converted copy travels in the narrower of its types") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    for (const bool widens : {false, true}) {
      sw::ReshardList list;
      list.add("w", {100}, (widens ? bfloat16 : float32).element, parse_layout({2}, "S0"),
               parse_layout({2}, "R"), (widens ? float32 : bfloat16).element);
      CHECK(Call(mesh, list, {.hosts = {0, 1}}).bytes_between_hosts() == 200);
    }
  });
}

TEST_CASE("sums and copies are scaled, added to the output, and rounded once") {
  struct Source {
    const FloatType* type;
    const char* layout;
    int terms;
  };
  const Source sources[] = {{&bfloat16, "P, P", 4},   {&bfloat16, "P, S1", 2}, {&float32, "Pavg, S0", 2},
                            {&float32, "R, Pmax", 2}, {&float64, "P, P", 4},   {&float16, "S0, S1", 1},
                            {&e4m3, "R, R", 1}};
  for (const unsigned seed : sweep_cases(64, harness::thinning * sweep_thinning(), 2)) {
    harness::launch(Mesh{4}, [&](const Line& mesh) {
      CAPTURE(seed);
      Dice dice(seed);
      Trial trial(mesh);
      for (const Source& source : sources) {
        const Extents shape{dice.roll(1, 5), dice.roll(0, 3) == 0 ? 700 : dice.roll(1, 40)};
        const FloatType& target = *float_types[dice.roll(0, 5)];
        const FloatType& work = source.type == &float64 || &target == &float64 ? float64 : float32;
        const sw::Scaling scaling{dice.roll(0, 1) == 0 ? 1 : -0.3, dice.roll(0, 1) == 0};
        const DynLayout from = parse_layout({2, 2}, source.layout);
        const DynLayout to =
            std::array{parse_layout({2, 2}, "R, R"), parse_layout({2, 2}, "S1, S0"),
                       parse_layout({3}, "S1", {3, 0, 1})}[static_cast<std::size_t>(dice.roll(0, 2))];
        const sw::detail::Layout& placed = sw::detail::Inside::of(from).layout;
        const auto term = [&](std::int64_t at, int number) {
          return source.type->round(static_cast<double>((at * 37 + number * 101) % 199 - 99) / 7);
        };
        const auto before = [&](std::int64_t at) { return target.round(static_cast<double>(at % 23) / 3); };
        const auto result = [&](std::int64_t at) {
          double total = term(at, 0);
          for (int number = 1; number < source.terms; ++number)
            total = reference::partial_op(placed) == sw::detail::Op::max
                        ? std::max(total, term(at, number))
                        : work.round(total + term(at, number));
          if (reference::partial_op(placed) == sw::detail::Op::avg) total /= source.terms;
          total = work.round(total * work.round(scaling.factor));
          return scaling.accumulate ? work.round(before(at) + total) : total;
        };
        const std::string name = source.type->name + " " + source.layout + " as " + target.name;
        trial.list.add(name, shape, source.type->element, from, to, target.element, scaling);
        const int number = reference::term_number(placed, mesh.rank());
        trial.add_input(*source.type,
                        trial.part(from, shape, [&](std::int64_t at) { return term(at, number); }));
        trial.add_output(name, target, trial.part(to, shape, result), trial.part(to, shape, before));
      }
      trial.check(seed % 2 == 0, {.hosts = {0, 0, seed % 3 == 0 ? 1 : 0, 0}});
    });
  }
}

TEST_CASE("a new Partial sum is scaled on its keeper, and the other ranks' terms stay as they are") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    Trial trial(mesh);
    for (const bool accumulate : {false, true}) {
      trial.list.add("w", {2, 3}, float32.element, parse_layout({2}, "R"), parse_layout({2}, "P"),
                     bfloat16.element, {-2, accumulate});
      trial.add_input(float32, Values(6, 5));
      const double kept = mesh.rank() == 0 ? -10 : -0.0;
      trial.add_output("w", bfloat16, Values(6, accumulate ? 7 + kept : kept));
    }
    trial.check(false);
  });
}

/// A matrix as 8-bit values, and the scales of its blocks.
struct Quantized {
  Values values;
  Values scales;  ///< by element

  Quantized(const FloatType& type, const Extents& shape, const Extents& block, const auto& value) {
    std::map<std::pair<std::int64_t, std::int64_t>, double> largest;
    const auto of = [&](std::int64_t at) -> double& {
      return largest[{at / shape[1] / block[0], at % shape[1] / block[1]}];
    };
    for (std::int64_t at = 0; at < shape[0] * shape[1]; ++at) of(at) = std::fmax(of(at), std::abs(value(at)));
    for (std::int64_t at = 0; at < shape[0] * shape[1]; ++at) {
      scales.push_back(scale_of(type, of(at)));
      values.push_back(type.round(float32.round(value(at) / scales.back())));
    }
  }
};

TEST_CASE("8-bit floats have a scale for each block, whichever side has them and wherever the other cuts") {
  for (const unsigned seed : sweep_cases(96, harness::thinning * sweep_thinning(), 4)) {
    harness::launch(Mesh{3}, [&](const Line& mesh) {
      CAPTURE(seed);
      Dice dice(seed);
      Trial trial(mesh);
      for (const int form : {0, 1, 2, 3}) {  // to fp8, from fp8, both, and a sum to fp8
        const Extents block{std::array{1, 4}[seed % 2], std::array{8, 3, 600}[seed / 2 % 3]};
        const Extents shape{dice.roll(1, 14), dice.roll(1, block[1] > 8 ? 700 : 50)};
        const FloatType& narrow = dice.roll(0, 1) == 0 ? e4m3 : e5m2;
        const FloatType& wide = form == 3 ? bfloat16 : *float_types[dice.roll(0, 3)];
        const auto layout = [&](bool in_blocks) {
          const int dim = dice.roll(0, 1);
          const std::int64_t side = block[static_cast<std::size_t>(dim)];
          const sw::DynCut cuts[] = {sw::Units{side}, sw::BlockCyclic{2 * side}, sw::Repeated{4 * side},
                                     sw::Chunks{}};
          return DynLayout({3}, {sw::DynPlacement::shard(dim, cuts[dice.roll(0, in_blocks ? 2 : 3)])});
        };
        const bool reads_fp8 = form == 1 || form == 2;
        const DynLayout from = form == 3 ? parse_layout({3}, "P") : layout(reads_fp8);
        const DynLayout to = layout(form != 1);
        const auto given = [&](std::int64_t at) {
          if (at == 5 || at == 61) return at == 5 ? double{NAN} : double{INFINITY};
          return at / shape[1] == 4 ? 0.0
                                    : float32.round(wide.round(static_cast<double>(at * 37 % 199 - 99) / 7));
        };
        const Quantized quantized(narrow, shape, block,
                                  [&](std::int64_t at) { return given(at) * (form == 3 ? 3 : 1); });
        const auto value = [&](std::int64_t at) { return quantized.values[static_cast<std::size_t>(at)]; };
        const auto scale = [&](std::int64_t at) { return quantized.scales[static_cast<std::size_t>(at)]; };
        const auto scales_of = [&](const DynLayout& side) {
          Values found;
          for (const std::int64_t at : positions(side, shape, mesh.rank()))
            if (at / shape[1] % block[0] == 0 && at % shape[1] % block[1] == 0) found.push_back(scale(at));
          return found;
        };
        const std::string name = std::to_string(form) + ", " + to_string(from) + " to " + to_string(to);
        trial.list.add(name, shape, (reads_fp8 ? narrow : wide).element, from, to,
                       (form == 1 ? wide : narrow).element,
                       {.block = block[0] == 1 ? Extents{block[1]} : block});
        if (reads_fp8) {
          trial.add_input(narrow, trial.part(from, shape, value));
          trial.add_input(float32, scales_of(from));
        } else {
          trial.add_input(wide, trial.part(from, shape, given));
        }
        if (form == 1) {
          trial.add_output(name, wide, trial.part(to, shape, [&](std::int64_t at) {
            return float32.round(value(at) * scale(at));
          }));
        } else {
          trial.add_output(name, narrow, trial.part(to, shape, value));
          trial.add_output("the scales of " + name, float32, scales_of(to));
        }
      }
      trial.check(seed % 4 < 2);
    });
  }
}

TEST_CASE("fused sources become 8-bit floats before they travel, if they join between blocks") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    const DynLayout from = parse_layout({1}, "R");
    const DynLayout to = parse_layout({1}, "R", {1});
    for (const std::int64_t first : {4, 3}) {
      Trial trial(mesh);
      const auto given = [](std::int64_t at) { return static_cast<double>(at * at % 61 - 9); };
      const Quantized quantized(e4m3, {8, 4}, {4, 4}, given);
      trial.list.add_fused("qk", 0, float32.element, {{{first, 4}, from}, {{8 - first, 4}, from}}, to,
                           e4m3.element, {.block = {4, 4}});
      trial.add_input(float32, trial.part(from, {first, 4}, given));
      trial.add_input(
          float32, trial.part(from, {8 - first, 4}, [&](std::int64_t at) { return given(at + 4 * first); }));
      trial.add_output("qk", e4m3, mesh.rank() == 1 ? quantized.values : Values());
      trial.add_output("scales", float32,
                       mesh.rank() == 1 ? Values{quantized.scales[0], quantized.scales[16]} : Values());
      trial.check(false);
      CHECK(Call(mesh, trial.list, {.hosts = {0, 1}}).bytes_between_hosts() == (first == 4 ? 32 + 8 : 128));
    }
  });
}

TEST_CASE("any cut between blocks will do for 8-bit floats, and any cut at all for the wider ones") {
  const auto accepts = [](std::int64_t extent, const char* from, const char* to) {
    return error_of<sw::Error>([&] {
      sw::ReshardList().add("w", {extent}, float32.element, parse_layout(from), parse_layout(to),
                            e4m3.element, {.block = {128}});
    });
  };
  CHECK(accepts(300, "S0, Shard<0, Sizes<75, 75>> on mesh 2x2", "R on mesh 4") == "nothing was thrown");
  CHECK(accepts(768, "R on mesh 2", "Shard<0, Units<192>> on mesh 2") == "nothing was thrown");
  CHECK(accepts(768, "R on mesh 2", "Shard<0, Weights<1, 2>> on mesh 2") == "nothing was thrown");
  CHECK(accepts(704, "R on mesh 2", "Shard<0, Segments<Segment<576>, Segment<128>>> on mesh 1") ==
        "nothing was thrown");
  check_mentions(accepts(704, "R on mesh 2", "Shard<0, Segments<Segment<576>, Segment<128>>> on mesh 2"),
                 {"within blocks"});
}

TEST_CASE("what cannot be converted or scaled is refused, and ranks compare their scaling") {
  const DynLayout rows = parse_layout({2}, "S0");
  const auto complaint = [&](const sw::DynElement& from, const sw::DynElement& to, const sw::Scaling& scaling,
                             const char* target = "S0") {
    return error_of<sw::Error>(
        [&] { sw::ReshardList().add("w", {6, 4}, from, rows, parse_layout({2}, target), to, scaling); });
  };
  const auto ints = sw::DynElement::of<int>();
  check_mentions(complaint(ints, ints, {.factor = 2}), {"tensor \"w\"", "int32 cannot be scaled"});
  check_mentions(complaint(float32.element, float32.element, {.accumulate = true}, "Pmax"),
                 {"PartialOf<Max>"});
  check_mentions(complaint(float32.element, bfloat16.element, {.block = {4}}), {"only 8-bit floats"});
  check_mentions(complaint(float32.element, e4m3.element, {.block = {2, 2}}),
                 {"the target", "within blocks of (2, 2)"});
  check_mentions(complaint(float32.element, e4m3.element, {.block = {0}}), {"a side of 1 or more"});
  check_mentions(complaint(float32.element, e4m3.element, {.accumulate = true, .block = {4}}),
                 {"cannot be added"});
  check_mentions(complaint(e4m3.element, e4m3.element, {.factor = 2, .block = {4}}),
                 {"no Partial layout or factor"});
  check_mentions(complaint(e5m2.element, e4m3.element, {.block = {4}}), {"too large for float8_e4m3"});
  harness::launch(Mesh{2}, [&](const Line& mesh) {
    sw::ReshardList list;
    list.add("w", {4}, float32.element, rows, rows, {}, {.factor = 2.0 + mesh.rank()});
    check_mentions(error_of<sw::MismatchError>([&] { Call(mesh, list); }), {"tensor \"w\"", " times "});
  });
}

}  // namespace conversion_test
