// SPDX-License-Identifier: MIT
// parse_layout: it reads back all that is printed, and no text can make it do worse than throw an Error.
// tests/apps/explain_test.py has the spellings and the messages, one by one.
#include <shardwright/layout/parse.hpp>

#include "support/checks.hpp"
#include "support/random_layouts.hpp"

namespace {

using namespace testing;
namespace sw = shardwright;
using sw::parse_layout;

sw::DynLayout random_layout(Dice& dice) {
  Dims mesh{dice.roll(1, 4)};
  for (int axis = 0; axis < mesh.count; ++axis) mesh[axis] = dice.roll(1, 4);
  sw::detail::GroupLayout placed{dice.layout(Grid(mesh), dice.shape(4, 5000)), {}};
  for (int rank = 0; rank < placed.layout.grid.size; ++rank) placed.ranks.push_back(rank ^ 5);
  return sw::DynLayout(placed);
}

std::uint64_t digest_of(const sw::DynLayout& layout) {
  return layout_digest(sw::detail::Inside::of(layout), 0);
}

TEST_CASE("what is printed is read back, with its mesh and ranks or without") {
  for (const unsigned seed : sweep_cases(20'000, 20)) {
    Dice dice(seed);
    const sw::DynLayout layout = random_layout(dice);
    const sw::detail::GroupLayout& placed = sw::detail::Inside::of(layout);
    const Grid& grid = placed.layout.grid;
    CAPTURE(to_string(layout));
    REQUIRE(digest_of(parse_layout(to_string(layout))) == digest_of(layout));
    REQUIRE(digest_of(parse_layout({grid.extent, grid.extent + grid.axes}, to_text(placed.layout),
                                   placed.ranks)) == digest_of(layout));
  }
}

TEST_CASE("a mesh and ranks come from the call or from the text") {
  CHECK(to_string(parse_layout({2}, "Partial()")) == "[Partial] on mesh (2) of ranks 0 1");
  CHECK(to_string(parse_layout("S(-1) R\r\n  On Mesh dp=2, tp=1\tof ranks [4, 3]\n")) ==
        "[Shard<-1>, Replicate] on mesh (2, 1) of ranks 4 3");
  CHECK(to_string(parse_layout("[only at 1, Shard<0>] on mesh (3, 2)")) ==
        "[Replicate, Shard<0>] on mesh (1, 2) of ranks 2 3");
  CHECK(parse_layout({2, 2}, "S-1 S0").local_shape({4, 6}, 0) == std::vector<std::int64_t>{2, 3});

  const auto complaint = [](const char* text) {
    return error_of<sw::Error>([&] { parse_layout({2}, text, {1, 0}); });
  };
  check_mentions(complaint("Shrad(0)"), {"parse_layout 'Shrad(0)': 'Shrad' is not a placement"});
  check_mentions(complaint("R on mesh 3"), {"its mesh is (3)", "gives (2)"});
  check_mentions(complaint("R of ranks 0 1"), {"its ranks are not those"});
  check_mentions(complaint("R of ranks 0 4294967297"), {"no rank 4294967297"});
  check_mentions(complaint("only at 2"), {"from 0 to 1"});
  check_mentions(complaint("S4294967296"), {"no dimension 4294967296"});
  check_mentions(error_of<sw::UsageError>([] { parse_layout("R"); }), {"no mesh"});
  check_mentions(error_of<sw::UsageError>([] { parse_layout("R on mesh 2 of ranks 1 1"); }),
                 {"listed twice"});
}

TEST_CASE("long texts are read or refused, up to the limit") {
  constexpr std::size_t limit = 1 << 20;
  CHECK(parse_layout({1}, std::string(limit - 1, ' ') + "R").has(0));
  check_mentions(error_of<sw::LimitError>([&] { parse_layout({1}, std::string(limit + 1, 'R')); }),
                 {"limit is 1048576"});
  for (const char* const start : {"", "R on mesh ", "R of ranks "}) {
    for (const char* const piece : {"R", "(", "a.", "x=", "9", "1,", "only at ", "\xe2"}) {
      std::string text = start;
      while (text.size() < limit / 16) text += piece;
      CHECK(error_of<sw::Error>([&] { parse_layout({2}, text); }).size() < 400);
    }
  }
}

TEST_CASE("a damaged text is refused on one line, or is a layout that prints and reads back") {
  const char* const pieces[] = {
      "S", "R",  "P",    "_S",       "max",   "(",       ")",        "<",          ">",         "{}",
      ",", "=",  "dim=", "sf=",      "-",     "0",       "7",        "9999999999", "::",        ".",
      " ", "\n", "\xe2", "\xc3\x97", "Sizes", "Segment", "CutOrder", "only at ",   " on mesh ", " of ranks "};
  int accepted = 0;
  for (const unsigned seed : sweep_cases(400'000, 20 * sweep_thinning())) {
    Dice dice(seed);
    std::string text = to_string(random_layout(dice));
    for (int edits = dice.roll(1, 3); edits > 0; --edits) {
      const auto at = static_cast<std::size_t>(dice.roll(0, static_cast<int>(text.size())));
      const std::string put = dice.roll(0, 9) == 0   ? std::string(1, static_cast<char>(dice.roll(0, 255)))
                              : dice.roll(0, 3) == 0 ? ""
                                                     : pieces[dice.roll(0, std::ssize(pieces) - 1)];
      const int removed = dice.roll(0, 1) == 0 ? 0 : dice.roll(0, 12);
      text.replace(at, static_cast<std::size_t>(removed), put);
    }
    CAPTURE(text);
    std::optional<sw::DynLayout> layout;
    const std::string message = error_of<sw::Error>([&] { layout = parse_layout(text); });
    REQUIRE(message.find('\n') == std::string::npos);
    if (!layout) continue;
    ++accepted;
    REQUIRE(to_string(parse_layout(to_string(*layout))) == to_string(*layout));
  }
  CHECK(accepted > 0);
}

}  // namespace
