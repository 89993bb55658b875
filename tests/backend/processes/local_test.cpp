// SPDX-License-Identifier: MIT
// What is particular to sw::processes: how ranks meet, die and go on.
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <shardwright/processes.hpp>

#include "support/checks.hpp"
#include "support/forked.hpp"

int false_ends = 0;  ///< that `recv` is still to report

extern "C" ssize_t __real_recv(int, void*, std::size_t, int);
/// Linux does this if the peer sends and closes in the middle of the call.
extern "C" ssize_t __wrap_recv(int file, void* data, std::size_t bytes, int flags) {
  if (false_ends == 0) return __real_recv(file, data, bytes, flags);
  if (const ssize_t waiting = __real_recv(file, data, bytes, flags | MSG_PEEK); waiting <= 0) return waiting;
  --false_ends;
  return 0;
}

namespace {

namespace sw = shardwright;
namespace pr = sw::processes;
using namespace std::chrono_literals;
using sw::detail::text, sw::Mesh, sw::Shape, testing::check_mentions, testing::error_of;
using testing::forked, testing::Shared, testing::Texts;

const sw::Options brief{.timeout = 1000ms};

std::string sum_of(const auto& mesh, int own) {
  sw::all_reduce(mesh, sw::make_view(&own, Shape{1}));
  return text({own});
}

std::string new_name() {
  static int names = 0;
  return text({"test ", ::getpid(), ".", ++names});
}

/// In a forked process, whose whole environment it replaces.
pr::Rendezvous under(const std::map<std::string, std::string>& variables) {
  ::clearenv();
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
  return pr::from_environment();
}

int sockets() {
  std::ifstream table("/proc/net/unix");
  int found = 0;
  for (std::string line; std::getline(table, line);)
    found += line.find("@shardwright.") != std::string::npos ? 1 : 0;
  return found;
}

TEST_CASE("two jobs at once each meet by their own name, again and again") {
  const std::string names[] = {new_name(), new_name() + std::string(500, '/')};
  const Texts sums = forked(6, [&](int number) {
    std::string all;
    for (int turn = 0; turn < 5; ++turn)
      all += sum_of(pr::make_mesh({names[number % 2], number / 2, 3}, Mesh{3}), number);
    return all;
  });
  CHECK(sums == Texts{"66666", "99999", "66666", "99999", "66666", "99999"});
}

TEST_CASE("ranks meet although a socket reports its end ahead of its last message") {
  const std::string name = new_name();
  const Texts results = forked(2, [&](int rank) {
    false_ends = 1;
    const std::string sum = sum_of(pr::make_mesh({name, rank, 2}, Mesh{2}), 1);
    return text({"sum ", sum, ", ends left ", false_ends});
  });
  CHECK(results == Texts(2, "sum 2, ends left 0"));
}

TEST_CASE("jobs that are started by hand with the same variables do not meet") {
  const Texts sums = forked(2, [](int job) {
    return forked(2, [&](int rank) {
      if (rank != job) std::this_thread::sleep_for(100ms);  // each job's first rank would fit the other's
      const pr::Rendezvous found =
          under({{"RANK", text({rank})}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "29500"}});
      return sum_of(pr::make_mesh(found, Mesh{found.size}), job + 1);
    })[0];
  });
  CHECK(sums == Texts{"2", "4"});
}

TEST_CASE("a launcher's variables give the rank, the size and the job") {
  using Variables = std::map<std::string, std::string>;
  const auto read = [](Variables variables, const Variables& defaults) {
    variables.insert(defaults.begin(), defaults.end());
    return forked(1, [&](int) {
      const pr::Rendezvous found = under(variables);
      return text({found.rank, " of ", found.size, ": ", found.name});
    })[0];
  };
  const Variables torchrun{{"RANK", "1"},
                           {"WORLD_SIZE", "2"},
                           {"LOCAL_WORLD_SIZE", "2"},
                           {"MASTER_ADDR", "localhost"},
                           {"MASTER_PORT", "29500"},
                           {"TORCHELASTIC_RUN_ID", "none"},
                           {"TORCHELASTIC_RESTART_COUNT", "0"}};
  const Variables srun{{"SLURM_PROCID", "2"},
                       {"SLURM_STEP_NUM_TASKS", "3"},
                       {"SLURM_STEP_NUM_NODES", "1"},
                       {"SLURM_JOB_ID", "77"},
                       {"SLURM_STEP_ID", "0"}};
  CHECK(read({}, torchrun) == "1 of 2: run none, restart 0 at localhost:29500");
  CHECK(read(srun, torchrun) == read({}, torchrun));
  CHECK(read({}, srun) == "2 of 3: step 77.0");
  CHECK(read({{"RANK", "2"}, {"WORLD_SIZE", "3"}}, srun) == "2 of 3: step 77.0");
  CHECK(read({{"SHARDWRIGHT_JOB", "mine"}}, torchrun) == "1 of 2: mine");
  CHECK(read({{"MASTER_PORT", "5"}}, srun) == "2 of 3: step 77.0 at :5");
  CHECK(read({{"SLURM_STEP_NUM_TASKS", "2"}, {"SLURM_STEP_NUM_NODES", "2"}}, torchrun) == read({}, torchrun));
  check_mentions(read({{"RANK", "0"}, {"WORLD_SIZE", "3"}}, srun), {"SHARDWRIGHT_JOB"});
  check_mentions(read({}, {}), {"RANK is not set"});
  check_mentions(read({{"RANK", "0"}}, {}), {"WORLD_SIZE is not set"});
  for (const char* bad : {"-1", "1x", "99999999999"})
    check_mentions(read({{"RANK", bad}}, torchrun), {"RANK is", bad, "not a count"});
  check_mentions(read({{"WORLD_SIZE", "4"}}, torchrun), {"LOCAL_WORLD_SIZE is 2 and not 4", "spans hosts"});
  check_mentions(read({{"SLURM_STEP_NUM_NODES", "3"}}, srun), {"spans hosts"});
}

TEST_CASE("ranks meet through an all-gather of the caller's") {
  pr::launch(Mesh{3}, [](const auto& old) {
    const auto all_gather = [&](std::span<const std::byte> own, std::span<std::byte> all) {
      sw::all_gather<0>(old, sw::make_view(own.data(), Shape{own.size()}),
                        sw::make_view(all.data(), Shape{all.size()}));
    };
    if (sum_of(pr::make_mesh(old.rank(), all_gather, Mesh{3}), old.rank()) != "3")
      throw std::logic_error("wrong");
  });
  check_mentions(error_of<sw::UsageError>([] { pr::make_mesh(1, [](auto, auto) {}, Mesh{2}); }),
                 {"did not put rank 1's bytes"});
  const auto alone = [](auto own, auto all) { std::ranges::copy(own, all.begin()); };
  check_mentions(error_of<sw::UsageError>([&] { pr::make_mesh(0, alone, Mesh{2}); }), {"left place 1 empty"});
}

TEST_CASE("make_mesh refuses what it cannot use, without waiting") {
  check_mentions(error_of<sw::UsageError>([] { pr::make_mesh({"x", 2, 2}, Mesh{2}); }),
                 {"no rank 2 among 2"});
  check_mentions(error_of<sw::UsageError>([] { pr::make_mesh({"x", 0, 3}, Mesh{2}); }), {"the job has 3"});
  check_mentions(error_of<sw::UsageError>([] { pr::make_mesh({}, Mesh{1}, {.shared_bytes = -1}); }), {"-1"});
  check_mentions(error_of<sw::UsageError>([] { pr::make_mesh({"", 0, 2}, Mesh{2}); }), {"no name"});
  check_mentions(error_of<sw::LimitError>([] { pr::launch(Mesh{1025}, [](auto&) {}); }), {"at most 1024"});
}

TEST_CASE("a meeting that goes wrong names the cause") {
  const auto meet = [](std::vector<std::pair<int, int>> ranks) {
    const std::string name = new_name();
    return forked(static_cast<int>(ranks.size()), [&](int number) {
      const auto [rank, size] = ranks[static_cast<std::size_t>(number)];
      return sum_of(
          pr::make_mesh({name, rank, size}, Mesh{size}, {}, {.timeout = rank == 0 ? 1000ms : 2000ms}), 1);
    });
  };
  for (const std::string& said : meet({{0, 3}, {2, 3}})) check_mentions(said, {"rank 1 has not come"});
  check_mentions(meet({{1, 2}})[0], {"rank 0 has not come"});
  for (const std::string& said : meet({{0, 3}, {1, 2}})) check_mentions(said, {"rank 1 counts 2 ranks"});
  for (const std::string& said : meet({{0, 3}, {1, 3}, {1, 3}}))
    check_mentions(said, {"two processes are rank 1"});
  const Texts roots = meet({{0, 2}, {0, 2}});
  check_mentions(roots[0] + roots[1], {"another process is rank 0", "rank 1 has not come"});
}

TEST_CASE("a rank that comes a little after a meeting has failed learns why") {
  const std::string name = new_name();
  const Texts said = forked(3, [&](int rank) {
    if (rank == 2) std::this_thread::sleep_for(100ms);
    const int size = rank == 1 ? 2 : 3;
    return sum_of(pr::make_mesh({name, rank, size}, Mesh{size}), 1);
  });
  check_mentions(said[2], {"rank 1 counts 2 ranks"});
}

TEST_CASE("another user's process can neither join nor map" * doctest::skip(::geteuid() != 0)) {
  namespace own = sw::detail::processes;
  const std::string name = new_name();
  const own::Segment segment(4096, 2);
  constexpr uid_t nobody = 65534;
  // The stranger works out its address before it changes its user, so that it has the right one.
  for (const int stranger : {0, 1}) {
    const Texts said = forked(2, [&](int rank) {
      own::Meeting meeting(name, rank, 2, segment.name(), 1000ms);
      if (rank == stranger && ::setuid(nobody) != 0) return std::string("no other user");
      if (rank == stranger && own::Segment(segment.name()).data() != nullptr) return std::string("mapped");
      return text({meeting.gather().size()});
    });
    check_mentions(said[0], {"rank 1 has not come"});
    check_mentions(said[1], {"another user's process"});
  }
}

TEST_CASE("nothing is left of ranks that are killed, as they meet or later") {
  const auto files = [] { return std::distance(std::filesystem::directory_iterator("/dev/shm"), {}); };
  const std::pair before(sockets(), files());
  const std::string name = new_name();
  const Texts said = forked(3, [&](int rank) {
    if (rank == 0)
      std::thread([&] {
        while (sockets() < before.first + 3) std::this_thread::sleep_for(1ms);  // its listener and two peers
        std::raise(SIGKILL);
      }).detach();
    return sum_of(pr::make_mesh({name, rank, 4}, Mesh{4}), 1);
  });
  check_mentions(said[1], {"rank 0 has ended"});
  forked(2, [&](int rank) {
    const auto mesh = pr::make_mesh({name, rank, 2}, Mesh{2});
    return text({std::raise(SIGKILL)});
  });
  CHECK(std::pair(sockets(), files()) == before);
}

TEST_CASE("the ranks of a launch end with their parent") {
  int held[2];
  REQUIRE(::pipe(held) == 0);
  forked(1, [](int) {
    pr::launch(Mesh{2}, [](const auto& mesh) {
      sw::barrier(mesh);
      if (mesh.rank() == 0) ::kill(::getppid(), SIGKILL);
      ::sleep(30);
      throw std::logic_error("alive");
    });
    return "";
  });
  ::close(held[1]);
  ::fcntl(held[0], F_SETFL, O_NONBLOCK);
  char byte = 0;
  CHECK(sw::detail::poll_for(10s,
                             [&] { return ::read(held[0], &byte, 1) == 0; }));  // nobody holds the other end
  ::close(held[0]);
}

TEST_CASE("a dead rank is named, and the survivors go on twice") {
  for (const std::int64_t shared_bytes : {INT64_MAX, std::int64_t{0}})
    for (const int first : {0, 2}) {
      const std::string name = new_name();
      const Texts said = forked(5, [&](int rank) {
        auto mesh = pr::make_mesh({name, rank, 5}, Mesh{5}, {shared_bytes});
        std::string log;
        for (const int dying : {first, 3}) {
          const std::string error = error_of<sw::PeerError>([&] {
            sw::barrier(mesh);
            if (mesh.rank() == dying) std::raise(SIGKILL);
            sum_of(mesh, 1);
          });
          if (error.find(text({"rank ", dying, ", whose process has ended"})) == std::string::npos)
            return error;
          const pr::Rendezvous rest = pr::survivors(mesh);
          mesh = pr::make_mesh(rest, Mesh{rest.size}, {shared_bytes});
          log += text({mesh.rank(), ":", sum_of(mesh, rank), " "});
        }
        return log;
      });
      CHECK(said == (first == 0 ? Texts{"", "0:10 0:6 ", "1:10 1:6 ", "2:10 2:6 ", ""}
                                : Texts{"0:8 0:4 ", "1:8 1:4 ", "", "2:8 2:4 ", ""}));
    }
}

TEST_CASE("a dead rank is named while another is slow") {
  const std::string name = new_name();
  const Shared<std::atomic<bool>> over;
  const Texts said = forked(3, [&](int rank) {
    const auto mesh = pr::make_mesh({name, rank, 3}, Mesh{3});
    if (rank == 2) std::raise(SIGKILL);
    if (rank == 1) return text({sw::detail::poll_for(30s, [&] { return (*over).load(); })});
    std::string error = error_of<sw::PeerError>([&] { sum_of(mesh, 1); });
    *over = true;
    return error;
  });
  check_mentions(said[0], {"rank 2, whose process has ended"});
  CHECK(said[1] == "1");
}

TEST_CASE("survivors can be called again after a second death") {
  const std::string name = new_name();
  const Texts said = forked(3, [&](int rank) {
    const auto mesh = pr::make_mesh({name, rank, 3}, Mesh{3});
    if (rank == 0) std::this_thread::sleep_for(300ms);  // until all have their meshes
    if (rank > 0) error_of<sw::PeerError>([&] { sw::barrier(mesh); });
    const int first = pr::survivors(mesh).size;
    if (rank == 1) std::raise(SIGKILL);
    const pr::Rendezvous rest = pr::survivors(mesh);
    return text({first, " ", sum_of(pr::make_mesh(rest, Mesh{rest.size}), 1)});
  });
  CHECK(said == Texts{"3 2", "", "3 2"});
}

TEST_CASE("survivors ends a mesh that has not failed, leaves out who dropped it, and names who stays away") {
  const std::string name = new_name();
  const Texts said = forked(3, [&](int rank) {
    const auto mesh = pr::make_mesh({name, rank, 3}, Mesh{3});
    std::string log = rank == 0 ? "" : error_of<sw::PeerError>([&] { sw::barrier(mesh); });
    if (rank == 0) std::this_thread::sleep_for(300ms);
    return rank == 1 ? log : text({pr::survivors(mesh).size});
  });
  check_mentions(said[1], {"rank 0 has called processes::survivors"});
  CHECK(said[0] + said[2] == "22");

  const Shared<std::atomic<bool>> over;
  const Texts late = forked(2, [&](int rank) {
    const auto mesh = pr::make_mesh({name, rank, 2}, Mesh{2}, {}, brief);
    if (rank == 1) return text({sw::detail::poll_for(60s, [&] { return (*over).load(); })});
    std::string error = error_of<sw::TimeoutError>([&] { pr::survivors(mesh); });
    *over = true;
    return error;
  });
  check_mentions(late[0], {"rank 1 is alive, but has not come"});
}

TEST_CASE("launch throws the first cause") {
  const auto with = [](const auto& deed) {
    return [=] {
      pr::launch(Mesh{3}, [&](const auto& mesh) {
        sw::barrier(mesh);
        if (mesh.rank() == 2) deed();
        sw::barrier(mesh);
      });
    };
  };
  CHECK_NOTHROW(with([] {})());
  CHECK(error_of<sw::ShapeError>(with([] { throw sw::ShapeError("odd"); })) == "odd");
  CHECK(error_of<sw::Error>(with([] { throw std::range_error("far"); })) == "rank 2 threw: far");
  check_mentions(error_of<sw::Error>(with([] { throw 7; })), {"rank 2 threw an exception"});
  check_mentions(error_of<sw::PeerError>(with([] { std::raise(SIGKILL); })),
                 {"Rank 2 was killed by signal 9"});
  check_mentions(error_of<sw::PeerError>(with([] { std::_Exit(0); })), {"Rank 2 ended before"});
  check_mentions(error_of<sw::UsageError>([] { pr::launch(Mesh{3}, [](auto&) {}, {.staging_bytes = -1}); }),
                 {"staging_bytes"});
}

TEST_CASE("the channel delivers messages of any length whole, in whatever order their tags are asked for") {
  namespace own = sw::detail::processes;
  const std::string name = new_name();
  const Texts said = forked(2, [&](int rank) {
    own::LocalChannel channel(rank, 2, 60s, [&](const own::SegmentName& mine) {
      return own::Meeting(name, rank, 2, mine, 60s).gather();
    });
    std::mt19937 random(1);
    for (int turn = 0; turn < 100; ++turn) {
      std::vector<std::vector<std::byte>> messages(4);
      for (auto& message : messages)
        message.assign(random() % 300'000 >> random() % 20, std::byte(random() % 255 + 1));
      std::array tags{1, 2, 3, 4};
      std::ranges::shuffle(tags, random);
      std::vector<own::LocalChannel::Transfer*> begun;
      const auto wait = [&](auto* transfer) {
        return sw::detail::poll_for(60s, [&] { return channel.is_done(*transfer); });
      };
      for (std::size_t i = 0; i < 4; ++i) {
        auto* transfer = begun.emplace_back(&channel.add_transfer(1 - rank, rank == 1, true));
        const int tag = rank == 0 ? static_cast<int>(i) + 1 : tags[i];
        auto& message = messages[static_cast<std::size_t>(tag - 1)];
        if (rank == 0) {
          channel.begin(*transfer, message.data(), std::ssize(message), tag);
          continue;
        }
        std::vector<std::byte> got(message.size() + 5);
        channel.begin(*transfer, got.data(), std::ssize(got), tag);
        message.resize(got.size());
        if (!wait(transfer) || got != message) return text({"wrong in turn ", turn});
      }
      if (!std::ranges::all_of(begun, wait)) return text({"stuck in turn ", turn});
    }
    return std::string("right");
  });
  CHECK(said == Texts{"right", "right"});
}

}  // namespace
