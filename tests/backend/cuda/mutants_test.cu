// SPDX-License-Identifier: MIT
// Plants races in the library's kernels, by weakening each barrier and fence in turn. The race detector must
// find them. This program is built with -lineinfo, so that a mutant says where it is.

#include <map>
#include <set>
#include <shardwright/moe.hpp>
#include <shardwright/token_drop.hpp>

#include "support/checks.hpp"
#include "support/peer_memory.cuh"

namespace mutants_test {

using namespace testing;
namespace emulator = sw::emulator;
using sw::Mesh, sw::Shape;
using Changes = std::set<std::string>;

using Work = std::function<void(Line&)>;

/// The emulator's failure, or what was thrown, with each rank on a GPU of its own.
std::string failure_of(int ranks, const Work& work) {
  emulator::expect_failure();
  const std::string thrown = error_of<sw::Error>(
      [&] { harness::launch_on<sw::DynMesh<1>>({}, Mesh{ranks}, work, harness::options()); });
  const std::string failure = emulator::take_failure();
  return !failure.empty() ? failure : thrown == "nothing was thrown" ? "" : thrown;
}

/// The changes to kernels that `work` executes without a failure, in either order of threads and under many
/// seeds. CUB's own barriers are left out. One line of source may become many instructions. Among peers each
/// of those must be caught, and otherwise any.
Changes survivors(const char* kernel, const Work& work, int ranks = 1) {
  emulator::set_detects_races(true);
  REQUIRE(failure_of(ranks, work) == "");
  std::map<int, std::string> open;
  Changes caught;
  const auto attempt = [&](int number, int turn) {
    emulator::set_thread_order(turn == 0 ? emulator::ThreadOrder::descending
                                         : emulator::ThreadOrder::ascending);
    emulator::set_seed(static_cast<std::uint64_t>(turn < 2 ? 0 : turn));
    emulator::set_mutant(kernel, number);
    const bool fails = !failure_of(ranks, work).empty();
    const emulator::Mutant mutant = emulator::mutant();
    if (fails) {
      caught.insert(mutant.change);
      open.erase(number);
    } else if (mutant.was_executed && mutant.change.find("/cub/") == std::string::npos) {
      open[number] = mutant.change;
    }
    return !mutant.change.empty();
  };
  for (int number = 0; attempt(number, 0); ++number) continue;
  for (int turn = 1; turn < (ranks > 1 ? 200 : 30); ++turn) {
    for (const auto& [number, change] : std::map(open)) {
      ranks == 1 && caught.contains(change) ? void(open.erase(number)) : void(attempt(number, turn));
    }
  }
  emulator::set_mutant("", 0);
  emulator::set_seed(0);
  emulator::set_detects_races(false);

  CHECK(!caught.empty());
  Changes survived;
  for (const auto& [number, change] : open) survived.insert(change);
  return survived;
}

void check_none(const Changes& survived) {
  for (const std::string& change : survived) FAIL_CHECK("nothing noticed this: ", change);
}

template <class Token>
auto indices_of(const Line& mesh, std::int64_t rows, std::int64_t count, const Token& token) {
  std::vector<std::int32_t> tokens;
  for (std::int64_t i = 0; i < rows * count; ++i)
    tokens.push_back(static_cast<std::int32_t>(token(i % count)));
  return holding(mesh, Shape{rows, count}, tokens);
}

TEST_CASE("transposes") {
  check_none(survivors("transpose_kernel", [](const Line& mesh) {
    for (const int rows : {64, 63}) {
      auto in = filled(mesh, Shape{1024, rows}, 1.0F);
      auto out = filled(mesh, Shape{rows, 1024}, 0.0F);
      sw::all_gather<0>(mesh, in.local().permute({1, 0}), out.local());
    }
  }));
}

TEST_CASE("token dropping") {
  check_none(survivors("sample_tokens_kernel", [](const Line& mesh) {
    auto indices = filled(mesh, Shape{1, 1, 3000}, 0);
    sw::sample_kept_tokens(mesh, {}, 9000, indices.local());
  }));
  check_none(survivors("mask_vectors_kernel", [](const Line& mesh) {
    auto indices = indices_of(mesh, 1, 33, [](auto i) { return i; });
    auto mask = filled(mesh, Shape{1, 1, 40, 40}, 1.0F);
    auto kept = filled(mesh, Shape{1, 1, 33, 33}, 0.0F);
    sw::gather_kept_mask(mesh, mask.local(), indices.local(), kept.local());
  }));
  check_none(survivors("token_columns_kernel", [](const Line& mesh) {
    auto ascending = indices_of(mesh, 1, 80, [](auto i) { return i + 1; });
    auto descending = indices_of(mesh, 1, 80, [](auto i) { return 39'999 - 500 * i; });
    auto all = filled(mesh, Shape{1, 40'000, 1}, 1.0F);
    auto kept = filled(mesh, Shape{1, 80, 1}, 1.0F);
    sw::gather_kept_tokens(mesh, all.local(), ascending.local(), all.local().slice(1, 0, 80));
    sw::scatter_kept_tokens(mesh, kept.local(), descending.local(), all.local());
  }));
}

TEST_CASE("routing") {
  Changes survived = survivors("phases_kernel", [](const Line& mesh) {
    constexpr int tokens = 300;
    auto router = sw::moe::prepare_router(mesh, {4, 2, tokens, 16, sw::moe::Keep::heaviest, 20, true, 4});
    auto ids = indices_of(mesh, tokens, 2, [](auto i) { return i; });
    auto weights = holding(mesh, Shape{tokens, 2}, counting<float>(2 * tokens));
    router.route(ids.local(), weights.local());
  });
  const auto excuse = [&](const char* start) {
    CHECK(std::erase_if(survived, [&](const std::string& change) { return change.starts_with(start); }) <= 1);
  };
  excuse(
      "bar.warp.sync removed");  // CUB asks for one between two scans of a warp, although those use no memory
  excuse("atom.global.add.u32 with a narrower scope");  // PlaceGroups has one block for up to 256 experts
  check_none(survived);
}

/// Two good calls, and one on which the ranks disagree. Each has several blocks, and with three ranks a lane
/// other than the first signals too. Rank 0 reads the reports while its peers have waited for nothing.
TEST_CASE("the handshake, and the report of a failure") {
  std::atomic<int> ended = 0;
  const Work work = [&](const Line& mesh) {
    Step step(mesh, 3 * 4100), odd(mesh, 3 * 4100 + mesh.rank());
    const int before = ended;
    step();
    step();
    odd();
    const std::shared_ptr<void> end(nullptr, [&](void*) { ended += mesh.rank() == 0 ? 1 : 0; });
    while (mesh.rank() != 0 && ended == before) std::this_thread::sleep_for(std::chrono::microseconds(200));
    sw::detail::catching<sw::MismatchError>([&] { sw::peer::synchronize(mesh); }, [](sw::MismatchError&) {});
  };
  check_none(survivors("reduce_kernel", work, 3));
  check_none(survivors("listen_kernel", work, 3));
}

}  // namespace mutants_test
