// SPDX-License-Identifier: MIT
// What only host back ends can show of the router: offsets past 2^31, and the bytes that the staged form
// sends.
#include <shardwright/moe.hpp>

#include "support/checks.hpp"
#include "support/deferred_backend.hpp"

namespace {

namespace sw = shardwright;
using sw::Shape;

TEST_CASE("rows past 2^31 bytes") {
  constexpr std::int64_t tokens = 38000;
  constexpr std::int64_t hidden = 7168;
  sw::threads::launch(sw::Mesh{1}, [](const auto& mesh) {
    using Device = std::remove_cvref_t<decltype(mesh)>;
    std::vector<std::uint8_t> pattern(tokens + hidden);  // tokens are windows on it
    for (std::size_t i = 0; i < pattern.size(); ++i)
      pattern[i] = static_cast<std::uint8_t>(i % 2 == 0 ? i % 251 : 0x3f);
    std::vector<int> ids(tokens * 8);
    for (std::size_t slot = 0; slot < ids.size(); ++slot) ids[slot] = static_cast<int>(slot % 8);
    auto router = sw::moe::prepare_router(mesh, {8, 8, tokens, hidden});
    sw::LocalTensor<std::uint8_t, 2, Device> rows(mesh, {tokens * 8, hidden}, false);
    router.dispatch(sw::make_view(pattern.data(), Shape{tokens, hidden}, {1, 1}),
                    sw::make_view(ids.data(), Shape{tokens, 8}), rows.local());
    std::int64_t wrong = 0;
    for (std::int64_t row = 0; row < tokens * 8; ++row)
      wrong += std::memcmp(&rows.local()(row, 0), pattern.data() + row % tokens, hidden) != 0 ? 1 : 0;
    CHECK(wrong == 0);

    // One column of each row, weighted so that only the last expert's counts.
    const auto results =
        sw::make_view(reinterpret_cast<float*>(rows.local().data()), Shape{tokens * 8, 1}, {hidden / 4, 1});
    std::vector<float> weights(ids.size());
    std::vector<float> y(tokens);
    for (std::int64_t row = 0; row < tokens * 8; ++row) results(row, 0) = static_cast<float>(row);
    for (std::size_t slot = 7; slot < weights.size(); slot += 8) weights[slot] = 1;
    router.combine(results, sw::make_view(weights.data(), Shape{tokens, 8}),
                   sw::make_view(y.data(), Shape{tokens, 1}));
    CHECK(y.back() == tokens * 8 - 1);
  });
}

TEST_CASE("by messages, a token goes to a rank once and a row comes back for each slot") {
  testing::deferred::launch(
      sw::Mesh{2},
      [](const auto& mesh) {
        auto router = sw::moe::prepare_router(mesh, {6, 3, 3, 400});
        const int far = mesh.rank() == 0 ? 3 : 0;
        const int near = 3 - far;
        const int ids[] = {far, far + 1, far + 2, near, far, -1, near, near + 1, near};
        std::vector<float> x(300);
        std::vector<float> rows(800);
        router.route(sw::make_view(ids, Shape{3, 3}));
        auto since = [&, last = mesh.backend().bytes_moved().sent]() mutable {
          mesh.check();
          const std::int64_t before = std::exchange(last, mesh.backend().bytes_moved().sent);
          return last - before;
        };

        router.dispatch(sw::make_view(x.data(), Shape{3, 100}), sw::make_view(rows.data(), Shape{8, 100}));
        CHECK(since() == 2 * 400);
        router.dispatch_backward(sw::make_view(rows.data(), Shape{8, 100}),
                                 sw::make_view(x.data(), Shape{3, 100}));
        CHECK(since() == 4 * 400);
      },
      {});
}

}  // namespace
