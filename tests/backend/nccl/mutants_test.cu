// SPDX-License-Identifier: MIT
// Plants races in the library's kernels, by weakening each barrier and fence in turn. The race detector must
// find them. This program is built with -lineinfo, so that a mutant says where it is.
#include <shardwright/nccl.cuh>

#include <set>
#include <shardwright/moe.hpp>
#include <shardwright/token_drop.hpp>

#include "support/checks.hpp"
#include "support/device_data.hpp"

namespace {

using namespace testing;
namespace emulator = sw::emulator;
using sw::Mesh, sw::Shape;
using Changes = std::set<std::string>;

/// The emulator's failure, if `work` has one.
std::string failure_of(const std::function<void(const Line&)>& work) {
  emulator::expect_failure();
  std::string thrown;
  try {
    harness::launch(Mesh{1}, [&](const Line& mesh) {
      work(mesh);
      sw::nccl::synchronize(mesh);
    });
  } catch (const sw::Error& error) {
    thrown = error.what();
  }
  const std::string failure = emulator::take_failure();
  return failure.empty() ? thrown : failure;
}

/// The changes that `work` executes without a failure. One line of source may become many instructions, and
/// counts as caught if any of them is. CUB's own barriers are left out.
Changes survivors(const char* kernel, const std::function<void(const Line&)>& work) {
  emulator::set_detects_races(true);
  REQUIRE(failure_of(work) == "");
  Changes caught, survived;
  for (int number = 0;; ++number) {
    emulator::set_mutant(kernel, number);
    const bool fails = !failure_of(work).empty();
    const emulator::Mutant mutant = emulator::mutant();
    if (mutant.change.empty()) break;
    if (mutant.was_executed && mutant.change.find("/cub/") == std::string::npos)
      (fails ? caught : survived).insert(mutant.change);
  }
  emulator::set_mutant("", 0);
  CHECK(!caught.empty());
  std::erase_if(survived, [&](const std::string& change) { return caught.contains(change); });
  return survived;
}

template <class Step>
auto indices_of(const Line& mesh, std::int64_t rows, std::int64_t count, const Step& token) {
  std::vector<std::int32_t> tokens;
  for (std::int64_t i = 0; i < rows * count; ++i)
    tokens.push_back(static_cast<std::int32_t>(token(i % count)));
  return holding(mesh, Shape{rows, count}, tokens);
}

TEST_CASE("transposes") {
  CHECK(survivors("transpose_kernel", [](const Line& mesh) {
          for (const int rows : {64, 63}) {
            auto in = filled(mesh, Shape{1024, rows}, 1.0F);
            auto out = filled(mesh, Shape{rows, 1024}, 0.0F);
            sw::all_gather<0>(mesh, in.local().permute({1, 0}), out.local());
          }
        }) == Changes());
}

TEST_CASE("token dropping") {
  CHECK(survivors("sample_tokens_kernel", [](const Line& mesh) {
          auto indices = filled(mesh, Shape{1, 1, 3000}, 0);
          sw::sample_kept_tokens(mesh, {}, 9000, indices.local());
        }) == Changes());
  CHECK(survivors("mask_vectors_kernel", [](const Line& mesh) {
          auto indices = indices_of(mesh, 1, 33, [](auto i) { return i; });
          auto mask = filled(mesh, Shape{1, 1, 40, 40}, 1.0F);
          auto kept = filled(mesh, Shape{1, 1, 33, 33}, 0.0F);
          sw::gather_kept_mask(mesh, mask.local(), indices.local(), kept.local());
        }) == Changes());
  CHECK(survivors("token_columns_kernel", [](const Line& mesh) {
          auto ascending = indices_of(mesh, 1, 80, [](auto i) { return i + 1; });
          auto descending = indices_of(mesh, 1, 80, [](auto i) { return 39'999 - 500 * i; });
          auto all = filled(mesh, Shape{1, 40'000, 1}, 1.0F);
          auto kept = filled(mesh, Shape{1, 80, 1}, 1.0F);
          sw::gather_kept_tokens(mesh, all.local(), ascending.local(), all.local().slice(1, 0, 80));
          sw::scatter_kept_tokens(mesh, kept.local(), descending.local(), all.local());
        }) == Changes());
}

TEST_CASE("routing") {
  const emulator::ThreadOrder usual = emulator::thread_order();
  emulator::set_thread_order(emulator::ThreadOrder::descending);  // so that blocks share the tiles
  CHECK(survivors("phases_kernel", [](const Line& mesh) {
          constexpr int tokens = 300;
          auto router =
              sw::moe::prepare_router(mesh, {4, 2, tokens, 16, sw::moe::Keep::heaviest, 20, true, 4});
          auto ids = indices_of(mesh, tokens, 2, [](auto i) { return i; });
          auto weights = holding(mesh, Shape{tokens, 2}, counting<float>(2 * tokens));
          router.route(ids.local(), weights.local());
        }) == Changes());
  emulator::set_thread_order(usual);
}

}  // namespace
