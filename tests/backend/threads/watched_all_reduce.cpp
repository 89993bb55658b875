// SPDX-License-Identifier: MIT
// The calls whose accesses lines_test.cpp counts. One thread plays all ranks, so none of them ever idles.
#include <shardwright/shardwright.hpp>
#include <vector>

namespace sw = shardwright;

/// Repeats an all-reduce of 16 floats. During the last, `watch` is told which rank runs, or -1. Returns
/// whether every rank has the sums.
bool all_reduce_on(int ranks, void (*watch)(int)) {
  using A = sw::detail::Arithmetic<float, sw::detail::Op::sum>;
  struct Rank {
    std::shared_ptr<sw::detail::MoveCall<sw::detail::threads::Backend>> call;
    alignas(64) float values[16];
    bool is_done;
  };
  const sw::threads::Group group(sw::Mesh{ranks});
  std::vector<Rank> all(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank)
    all.begin()[rank].call =
        sw::detail::plan_pattern(group.join(rank).backend(), {}, sw::detail::all_reduce_pattern(A::reduction),
                                 sw::detail::make_dims(16), sw::detail::element_type<float>, false);

  constexpr int repeats = 40;
  for (int repeat = 1; repeat <= repeats; ++repeat) {
    const auto as_each_rank = [&](const auto& step) {
      for (int rank = ranks - 1; rank >= 0; --rank) {
        Rank& own = all.begin()[rank];
        watch(repeat == repeats ? rank : -1);
        step(own);
        watch(-1);
      }
    };
    as_each_rank([](Rank& own) {
      for (float& value : own.values) value = 1;
      const sw::detail::Buffer buffer = sw::detail::buffer_of(sw::make_view(own.values, sw::Shape{16}));
      own.call->check<void>(buffer, buffer, nullptr, {});
      own.call->start<A>();
      own.is_done = false;
    });
    for (int left = ranks; left > 0;)
      as_each_rank([&](Rank& own) {
        if (own.is_done) return;
        own.is_done = own.call->execution.poll<A>();
        if (own.is_done) --left;
      });
  }
  for (const Rank& own : all)
    for (const float value : own.values)
      if (value != static_cast<float>(ranks)) return false;
  return true;
}
