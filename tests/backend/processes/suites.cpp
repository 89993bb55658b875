// SPDX-License-Identifier: MIT
// The typed suites with a process for each rank. They are one program, so that it is started once for each
// mode.
#define SHARDWRIGHT_TEST_MPI_THREADS  // for progress in the background
#include <unistd.h>

#include "suite/together.cpp"

namespace sweep {
#include "suite/sweep_test.cpp"
}

TEST_CASE("a reshard and a typed call find the hosts by themselves") {
  namespace sw = shardwright;
  harness::launch(sw::Mesh{4}, [](const testing::Line& group) {
    char name[256] = {};
    gethostname(name, sizeof(name) - 1);
    const std::vector<std::uint64_t> own{sw::detail::digest_of(name)};
    const std::vector<std::uint64_t> all = sw::detail::gather_lines(group, "host names", own);
    const auto hosts = harness::memory_is("off") ? 4 : std::ssize(std::set(all.begin(), all.end()));
    sw::ReshardList list;
    list.add("x", {400}, sw::DynElement::of<float>(), {{4}, {sw::Shard<0>{}}}, {{4}, {sw::Replicate{}}});
    CHECK(sw::prepare_reshard(group, list).bytes_between_hosts() == 1600 * (hosts - 1));

    using namespace sw::detail;
    Move move{Layout(Grid(make_dims(4))), Layout(Grid(make_dims(4)))};
    move.from.on[0] = Placement::shard(0);
    const auto gather = prepare_move<sw::Direct>(group.backend(), group.options(),
                                                 {"gather", move, make_dims(400)}, element_type<float>);
    Index sent = 0;
    for (const Send& send : gather->schedule.all_sends)
      if (hosts == 4 || all[static_cast<std::size_t>(send.peer)] != own[0]) sent += send.elements;
    CHECK(sent == 100 * (hosts - 1));
  });
}
