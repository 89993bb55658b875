// SPDX-License-Identifier: MIT
// What is particular to the MPI back end, on 4 processes. The suite "death" must run by itself.
#include <malloc.h>
#include <sys/wait.h>

#include <csignal>

#include "backend/mpi/watch.hpp"
#include "support/checks.hpp"
#include "support/random_layouts.hpp"

namespace {

namespace sw = shardwright;
using namespace testing;
using namespace std::chrono_literals;
using harness::on_processes;
using sw::Mesh, sw::Shape, sw::Shard, sw::Sharding;
using Line = sw::mpi::DeviceMesh<sw::DynMesh<1>>;
using Ints = std::vector<int>;
using Counts = std::vector<std::int64_t>;

Line line_of(MPI_Comm communicator, const sw::mpi::Config& config = harness::config(),
             const sw::Options& options = {}) {
  int ranks = 0;
  MPI_Comm_size(communicator, &ranks);
  return sw::mpi::make_mesh(communicator, Mesh{ranks}, config, options);
}

template <class T>
sw::View<T, 1> view_of(std::vector<T>& values) {
  return sw::make_view(values.data(), Shape{values.size()});
}

int sum_of_ranks(const auto& mesh) {
  Ints value{mesh.rank()};
  sw::all_reduce(mesh, view_of(value));
  return value[0];
}

/// As the environment and the host names have it, whatever the library has found.
bool shares_memory(const Line& mesh) {
  std::array<char, 64> own{};
  std::vector<std::array<char, 64>> names(static_cast<std::size_t>(mesh.size()));
  ::gethostname(own.data(), own.size() - 1);
  sw::all_gather<0>(mesh, sw::make_view(&own, Shape{1}), view_of(names));
  return !harness::memory_is("off") && std::ranges::count(names, own) == mesh.size();
}

/// `count` elements of the library's memory or of the caller's.
template <class T>
class Room {
 public:
  Room(const Line& mesh, std::int64_t count, bool library)
      : tensor_(mesh, Shape{library ? count : 0}),
        own_(static_cast<std::size_t>(library ? 0 : count)),
        view(library ? tensor_.local() : view_of(own_)) {}

 private:
  sw::LocalTensor<T, 1, Line> tensor_;
  std::vector<T> own_;

 public:
  sw::View<T, 1> view;
};

bool has_fatal_errors(MPI_Comm communicator) {
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(communicator, &handler);
  const bool fatal = handler == MPI_ERRORS_ARE_FATAL;
  MPI_Errhandler_free(&handler);
  return fatal;
}

TEST_CASE("the caller's communicator, error handler and messages are left alone") {
  on_processes(4, [](MPI_Comm all) {
    MPI_Comm own = MPI_COMM_NULL;
    MPI_Comm_dup(all, &own);
    int received = -1;
    MPI_Request anything = MPI_REQUEST_NULL;
    MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, own, &anything);
    const Line mesh = line_of(own);
    CHECK(sum_of_ranks(mesh) == 6);
    CHECK(sum_of_ranks(line_of(own)) == 6);

    const int rank = mesh.rank();
    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % 4, 2, own);
    CHECK(sum_of_ranks(mesh) == 6);
    MPI_Wait(&anything, MPI_STATUS_IGNORE);
    CHECK(received == (rank + 3) % 4);
    CHECK(has_fatal_errors(own));
    MPI_Comm_free(&own);
    CHECK(sum_of_ranks(mesh) == 6);
  });
}

TEST_CASE("make_mesh refuses what it cannot use") {
  on_processes(2, [](MPI_Comm pair) {
    const auto complaint = [](MPI_Comm communicator, int ranks, const sw::mpi::Config& config = {},
                              const sw::Options& options = {}) {
      return error_of<sw::UsageError>(
          [&] { sw::mpi::make_mesh(communicator, Mesh{ranks}, config, options); });
    };
    check_mentions(complaint(MPI_COMM_NULL, 2), {"MPI_COMM_NULL"});
    check_mentions(complaint(pair, 3), {"needs 3 ranks", "has 2"});
    check_mentions(complaint(pair, 2, {.shared_bytes = -1}), {"shared_bytes is -1"});
    check_mentions(complaint(pair, 2, {.message_bytes = std::int64_t{1} << 31}), {"2^30"});
    check_mentions(complaint(pair, 2, {}, {.timeout = 0ms}), {"timeout"});
    check_mentions(complaint(pair, 2, {}, {.background_progress = true}),
                   {"MPI_THREAD_MULTIPLE", "MPI_Init_thread"});
    MPI_Comm between = MPI_COMM_NULL;
    MPI_Intercomm_create(MPI_COMM_SELF, 0, pair, 1 - MpiProcesses::get().rank(), 0, &between);
    check_mentions(complaint(between, 2), {"intercommunicator"});
    MPI_Comm_free(&between);
  });
}

TEST_CASE("make_mesh refuses an MPI job whose size is not WORLD_SIZE") {
  on_processes(2, [](MPI_Comm pair) {
    ::setenv("WORLD_SIZE", "3", 1);
    check_mentions(error_of<sw::UsageError>([&] { line_of(pair); }),
                   {"WORLD_SIZE is 3", "a size of 4", "torchrun"});
    CHECK(line_of(MPI_COMM_SELF).size() == 1);
    for (const char* fitting : {"4", "2", ""}) {
      ::setenv("WORLD_SIZE", fitting, 1);
      CHECK(sum_of_ranks(line_of(pair)) == 1);
    }
    ::unsetenv("WORLD_SIZE");
  });
}

TEST_CASE("meshes that are gone leave no communicator, no mapping and no file") {
  const auto files = [] { return std::distance(std::filesystem::directory_iterator("/dev/shm"), {}); };
  const long communicators = open_communicators;
  const auto files_before = files();
  for (int i = 0; i < 10; ++i)
    on_processes(4, [&](MPI_Comm all) {
      const Line mesh = line_of(all);
      CHECK(sum_of_ranks(mesh) == 6);
      CHECK((mapped_segments() > 0) == !harness::memory_is("off"));
      CHECK(files() == files_before);
    });
  CHECK(open_communicators <= communicators + 2);  // the last ones go with the next mesh, or at the end
  CHECK(mapped_segments() == 0);
  CHECK(segment_bytes() == 0);
}

TEST_CASE("sums have the same bits as on threads, wherever the buffers are") {
  const auto terms = [](int rank, sw::View<float, 1> view) {
    Dice dice(static_cast<unsigned>(rank));
    for (std::int64_t i = 0; i < view.size(); ++i)
      view(i) = std::ldexp(static_cast<float>(dice.roll(-99999, 99999)), dice.roll(-12, 12));
  };
  constexpr std::int64_t count = 300'007;
  std::vector<float> expected;
  sw::threads::launch(Mesh{4}, [&](const auto& mesh) {
    std::vector<float> values(count);
    terms(mesh.rank(), view_of(values));
    sw::all_reduce(mesh, view_of(values));
    if (mesh.rank() == 0) expected = values;
  });
  on_processes(4, [&](MPI_Comm all) {
    const Line mesh = line_of(all);
    for (const int private_ranks : {0, 1, 4}) {
      const Room<float> values(mesh, count, mesh.rank() >= private_ranks);
      terms(mesh.rank(), values.view);
      sw::all_reduce(mesh, values.view);
      CHECK(std::ranges::equal(std::as_bytes(std::span(values.view.data(), count)),
                               std::as_bytes(std::span(expected))));
    }
  });
}

/// Every rank's part of an all-gather, from and into either kind of memory.
void check_gather(const Line& mesh, std::int64_t each, bool library_input, bool library_output) {
  const Room<int> part(mesh, each, library_input);
  const Room<int> whole(mesh, each * mesh.size(), library_output);
  std::iota(part.view.data(), part.view.data() + each, static_cast<int>(each * mesh.rank()));
  sw::all_gather<0>(mesh, part.view, whole.view);
  Ints expected(static_cast<std::size_t>(whole.view.size()));
  std::iota(expected.begin(), expected.end(), 0);
  CHECK(std::equal(expected.begin(), expected.end(), whole.view.data()));
}

TEST_CASE("within a host no data goes through MPI, and peers touch a rank's tensors only if all can") {
  on_processes(4, [](MPI_Comm all) {
    const Line mesh = line_of(all);
    const bool shared = shares_memory(mesh);
    for (const int kinds : {0, 1, 2, 3}) {
      seen = {};
      check_gather(mesh, 100'000, kinds % 2 == 1, kinds / 2 == 1);
      CHECK((seen.sends == 0) == shared);
    }
  });
}

TEST_CASE("when shared memory is short, tensors are private and messages go through MPI") {
  on_processes(4, [](MPI_Comm all) {
    const bool shared = shares_memory(line_of(all));
    const bool odd = MpiProcesses::get().rank() == 1;
    for (const std::int64_t limit : {0, 100, 64 << 10, 5 << 20}) {
      const Line mesh = line_of(all, odd ? sw::mpi::Config{.shared_bytes = limit} : harness::config());
      seen = {};
      check_gather(mesh, 300'000, true, true);
      CHECK((seen.sends == 0) ==
            (shared && limit == 5 << 20));  // there is room for its rings, but not its tensors
      if (odd) CHECK(segment_bytes() <= limit);
    }

    // Growing a file past this limit would end the process.
    rlimit before{};
    ::getrlimit(RLIMIT_FSIZE, &before);
    const rlimit low{1 << 20, before.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &low);
    const Line mesh = line_of(all);
    ::setrlimit(RLIMIT_FSIZE, &before);
    check_gather(mesh, 300'000, true, true);
    check_mentions(error_of<sw::LimitError>([&] { Room<char>(mesh, std::int64_t{1} << 61, true); }),
                   {"out of memory"});
  });
}

TEST_CASE("freed tensors give their pages back, and new ones are zero and apart") {
  on_processes(2, [](MPI_Comm pair) {
    const Line mesh = line_of(pair);
    const std::int64_t before = segment_bytes();
    Dice dice(4);
    std::vector<sw::LocalTensor<char, 1, Line>> tensors(40);
    const auto holds_only = [](sw::View<char, 1> view, int value) {
      return std::count(view.data(), view.data() + view.size(), value) == view.size();
    };
    for (int i = 0; i < 400; ++i) {
      const int place = dice.roll(0, 39);
      auto& tensor = tensors[static_cast<std::size_t>(place)];
      CHECK(holds_only(tensor.local(), 1 + place));
      tensor = {mesh, Shape{dice.roll(1, 1 << dice.roll(0, 20))}};
      CHECK(holds_only(tensor.local(), 0));
      std::fill_n(tensor.local().data(), tensor.local().size(), static_cast<char>(1 + place));
    }
    tensors.clear();
    CHECK(segment_bytes() <= before + (1 << 20));  // the slabs of the small ones stay
  });
}

TEST_CASE("a small broadcast between hosts is MPI's own, with any strides") {
  on_processes(4, [](MPI_Comm all) {
    const Line usual = line_of(all);
    const bool shared = shares_memory(usual);
    for (const auto& [count, native] : {std::pair{4000, true}, {4000, false}, {500'000, true}}) {
      const Line mesh = usual.with_options({.native_collectives = native});
      Ints values(static_cast<std::size_t>(2 * count), mesh.rank());
      Ints expected = values;
      for (int i = 0; i < count; ++i) expected[2 * static_cast<std::size_t>(i)] = i;
      if (mesh.rank() == 3) values = expected;
      seen = {};
      sw::mesh_broadcast(mesh, sw::make_view(values.data(), Shape{count}, {2}), {3});
      CHECK(values == expected);
      CHECK(seen.broadcasts == (!shared && native && count == 4000 ? 1 : 0));
    }
  });
  check_mentions(error_of<sw::MismatchError>([] {
                   on_processes(4, [](MPI_Comm all) {
                     const Line mesh = line_of(all, harness::config(), {.timeout = 2s});
                     Ints values(4000, mesh.rank());
                     sw::mesh_broadcast(mesh, view_of(values), {mesh.rank() / 2 * 3});
                   });
                 }),
                 {"broadcast"});
}

TEST_CASE("ranks that move nothing between them still find a disagreement") {
  check_mentions(error_of<sw::MismatchError>([] {
                   on_processes(4, [](MPI_Comm all) {
                     // Only ranks 1 and 2 swap their parts.
                     const auto mesh = sw::mpi::make_mesh(all, Mesh{2, 2}, harness::config());
                     const Shape shape{4, mesh.rank() == 3 ? 6 : 4};
                     sw::redistribute<Sharding<Shard<1>, Shard<0>>>(
                         sw::make_tensor<int, Sharding<Shard<0>, Shard<1>>>(mesh, shape));
                   });
                 }),
                 {"(4, 6)", "(4, 4)"});
}

TEST_CASE("three parts go in messages of 7 bytes") {
  on_processes(3, [](MPI_Comm three) {
    const Line mesh =
        line_of(three, {.shared_bytes = 0, .message_bytes = MpiProcesses::get().rank() == 0 ? 7 : 999});
    std::vector<std::uint8_t> whole(3 * 80);
    std::vector<std::uint8_t> part(80);
    std::iota(part.begin(), part.end(), static_cast<std::uint8_t>(80 * mesh.rank()));
    seen = {};
    sw::all_gather<0>(mesh, view_of(part), view_of(whole));
    CHECK(seen.largest_piece == 7);
    for (std::size_t i = 0; i < whole.size(); ++i) CHECK(whole[i] == i);
  });
}

TEST_CASE("elements may be larger than a header and than a ring's slot") {
  using Large = std::array<int, 150'000>;
  on_processes(4, [](MPI_Comm all) {
    const Line mesh = line_of(all);
    std::vector<Large> part(2);
    std::vector<Large> whole(8);
    for (std::size_t i = 0; i < 2; ++i) part[i].fill(2 * mesh.rank() + static_cast<int>(i));
    sw::all_gather<0>(mesh, view_of(part), view_of(whole));
    for (std::size_t i = 0; i < 8; ++i) CHECK(std::ranges::count(whole[i], i) == 150'000);
  });
}

TEST_CASE("ranks that disagree on their staging or their sub-meshes are told") {
  check_mentions(error_of<sw::MismatchError>([] {
                   on_processes(4, [](MPI_Comm all) {
                     sum_of_ranks(line_of(all, harness::config(),
                                          {.staging_bytes = MpiProcesses::get().rank() == 3 ? 999 : 4096}));
                   });
                 }),
                 {"staging_bytes", "999"});
  CHECK_THROWS_AS(on_processes(4,
                               [](MPI_Comm all) {
                                 const auto mesh = sw::mpi::make_mesh(all, Mesh{2, 2}, harness::config());
                                 if (mesh.rank() == 0) {
                                   mesh.submesh<1, 0>();
                                 } else {
                                   sum_of_ranks(mesh.submesh<1>());
                                   sw::barrier(mesh);  // a rank that left could be noticed first
                                 }
                               }),
                  sw::MismatchError);
}

TEST_CASE("an error of MPI's is a BackendError on every rank") {
  on_processes(4, [](MPI_Comm all) {
    const Line mesh = line_of(all, {.shared_bytes = 0}, {.timeout = 2s});
    auto barrier = sw::prepare_barrier(mesh);
    sends_fail = mesh.rank() == 2;
    auto request = barrier.start();
    sends_fail = false;
    check_mentions(error_of<sw::BackendError>([&] { request.wait(); }), {"rank 2", "MPI_Isend failed"});
  });
}

TEST_CASE("a rank that stalls in mid-call is named, and so is a buffer that MPI will not give back") {
  static Ints own(10 << 20, 1);  // it must last until MPI_Finalize; the library's tensor need not
  for (const bool library : {false, true}) {
    harness::Counter over;
    on_processes(2, [&](MPI_Comm pair) {
      const Line mesh = line_of(pair, harness::config(), {.timeout = 500ms});
      const bool shared = shares_memory(mesh);
      sw::LocalTensor<int, 1, Line> tensor(mesh, Shape{library ? own.size() : 0});
      const auto values = library ? tensor.local() : view_of(own);
      std::fill_n(values.data(), values.size(), 1);
      auto call = sw::prepare_all_reduce<int>(mesh, values.shape());
      auto request = call.start(values, values);
      if (mesh.rank() == 1) {
        for (int found = 0; over == 0; std::this_thread::sleep_for(1ms))
          MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, pair, &found, MPI_STATUS_IGNORE);
        CHECK_THROWS_AS(request.wait(), sw::TimeoutError);
        return;
      }
      const std::string message = error_of<sw::TimeoutError>([&] { request.wait(); });
      check_mentions(message, {"waits for rank 1"});
      CHECK_MESSAGE((message.find("cannot cancel rank 0's send to rank 1") == std::string::npos) == shared,
                    message);
      const std::int64_t before = status_bytes("VmRSS");
      tensor = {};
      CHECK((before - status_bytes("VmRSS") > 16 << 20) == (library && shared));
      ++over;
    });
  }
}

TEST_CASE("once a rank has unwound, no peer writes to its tensors") {
  constexpr std::int64_t count = 1 << 20;
  for (int attempt = 0; attempt < 10; ++attempt) {
    on_processes(2, [&](MPI_Comm pair) {
      const Line mesh = line_of(pair);
      const Room<int> part(mesh, count, true);
      const Room<int> whole(mesh, 2 * count, true);
      const auto last = [&] { return Ints(&whole.view(2 * count - 16), whole.view.data() + 2 * count); };
      std::fill_n(part.view.data(), count, 1);
      auto call = sw::prepare_all_gather<int, 0>(mesh, whole.view.shape());
      const auto both = [&] { sw::barrier(mesh), call(part.view, whole.view); };
      if (mesh.rank() == 1) return check_mentions(error_of<sw::PeerError>(both), {"rank 0 threw"});
      sw::barrier(mesh);
      try {
        const auto request = call.start(part.view, whole.view);
        std::this_thread::sleep_for(attempt * 100us);
        throw std::range_error("gave up");
      } catch (const std::range_error&) {
        const Ints when_unwound = last();
        std::this_thread::sleep_for(10ms);
        CHECK(last() == when_unwound);
      }
    });
  }
}

TEST_CASE("make_mesh gives up on a rank that does not come") {
  harness::Counter over;
  on_processes(2, [&](MPI_Comm pair) {
    if (MpiProcesses::get().rank() == 1) {
      while (over == 0) std::this_thread::sleep_for(1ms);
      check_mentions(error_of<sw::PeerError>([&] { line_of(pair); }), {"rank 0"});
      ++over;
      return;
    }
    check_mentions(error_of<sw::TimeoutError>([&] { line_of(pair, {}, {.timeout = 100ms}); }),
                   {"make_mesh", "not every rank", "MPI_Comm_idup", "stays pending"});
    for (++over; over == 1; std::this_thread::sleep_for(1ms))
      line_of(MPI_COMM_SELF);  // tidies up what is left
  });
}

TEST_CASE("make_mesh throws when MPI has no communicator left") {
  on_processes(2, [](MPI_Comm pair) {
    std::vector<MPI_Comm> taken;
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (MPI_Comm copy = MPI_COMM_NULL; MPI_Comm_dup(MPI_COMM_SELF, &copy) == MPI_SUCCESS;)
      taken.push_back(copy);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
    std::vector<Line> meshes;  // each may first free the communicator of one that is gone
    check_mentions(error_of<sw::BackendError>([&] {
                     while (meshes.size() < 100) meshes.push_back(line_of(MPI_COMM_SELF));
                   }),
                   {"MPI_Comm_idup failed"});
    for (MPI_Comm& copy : taken) MPI_Comm_free(&copy);
    open_communicators += std::ssize(taken) - 1;
    CHECK(has_fatal_errors(MPI_COMM_SELF));
    CHECK(has_fatal_errors(MPI_COMM_WORLD));
    CHECK(sum_of_ranks(line_of(pair)) == 1);
  });
}

TEST_CASE("a rank keeps its deadline while the text of a peer's failure is on its way") {
  harness::Counter sent;
  on_processes(2, [&](MPI_Comm pair) {
    const Line mesh = line_of(pair, {.shared_bytes = 0}, {.timeout = 100ms});
    MPI_Barrier(pair);
    if (mesh.rank() == 1) {
      CHECK_THROWS_AS(sw::barrier(mesh), sw::TimeoutError);
      return ++sent;
    }
    while (sent == 0) std::this_thread::sleep_for(1ms);
    const long before = blocking_receives;
    requests_stall = true;
    const std::string message = error_of<sw::TimeoutError>([&] { sw::barrier(mesh); });
    requests_stall = false;
    check_mentions(message, {"rank 0 waits for rank 1"});
    CHECK(blocking_receives == before);
  });
}

TEST_CASE("a child of fork() that destroys its tensors and its mesh leaves its parent's alone") {
  on_processes(2, [](MPI_Comm pair) {
    std::optional<Line> mesh(line_of(pair));
    std::optional<Room<int>> values(std::in_place, *mesh, 100'000, true);
    const auto view = values->view;
    std::fill_n(view.data(), view.size(), 1);
    const pid_t child = ::fork();
    if (child == 0) {
      seen = {};
      values.reset();
      mesh.reset();
      std::_Exit(seen.sends == 0 ? 0 : 1);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    CHECK(status == 0);
    sw::all_reduce(*mesh, view);
    CHECK(std::count(view.data(), view.data() + view.size(), 2) == view.size());
  });
}

TEST_CASE("all meshes together map at most a quarter of a limited address space") {
  on_processes(2, [](MPI_Comm pair) {
    constexpr std::int64_t limit = std::int64_t{8} << 30;
    rlimit before{};
    ::getrlimit(RLIMIT_AS, &before);
    const rlimit low{limit, before.rlim_max};
    ::setrlimit(RLIMIT_AS, &low);
    for (int turn = 0; turn < 2; ++turn) {  // the second finds what the first gave back
      const std::int64_t at_first = status_bytes("VmSize");
      std::vector<Line> meshes;
      for (int i = 0; i < 6; ++i) CHECK(sum_of_ranks(meshes.emplace_back(line_of(pair, {}))) == 1);
      CHECK(mapped_segments() == 12);
      CHECK(status_bytes("VmSize") - at_first > limit / 8);
      CHECK(status_bytes("VmSize") - at_first < limit / 4 + (64 << 20));
    }
    ::setrlimit(RLIMIT_AS, &before);
  });
}

TEST_CASE("a rank that waits long sleeps") {
  on_processes(2, [](MPI_Comm pair) {
    const Line mesh = line_of(pair, harness::config(), {.timeout = std::chrono::milliseconds::max()});
    if (mesh.rank() == 1) std::this_thread::sleep_for(400ms);
    const std::clock_t before = std::clock();
    sw::barrier(mesh);
    CHECK(std::clock() - before < CLOCKS_PER_SEC / 5);
  });
}

/// One call of the soak, in flight. Element i of rank r's input is `seed + 1000003 r + i`.
class SoakCall {
 public:
  static constexpr std::int64_t longest = 100'000;

  SoakCall(const Line& everyone, const Line& group)
      : mesh_(group),
        sum_(sw::prepare_all_reduce<int>(group, Shape{longest})),
        gather_(sw::prepare_all_gather<int, 0>(group, Shape{longest})),
        rows_(group, Shape{longest}),
        barrier_(group),
        in_{{everyone, longest, false}, {everyone, longest, true}},
        out_{{everyone, longest, false}, {everyone, longest, true}} {}

  /// `shared` rolls alike on all ranks.
  void start(Dice& shared, Dice& own) {
    kind_ = shared.roll(0, 3);
    seed_ = shared.roll(0, 1 << 20);
    each_ = shared.roll(0, shared.roll(0, 99) == 0 ? longest / 4 : 100);
    const int memory = shared.roll(0, 4);
    const auto in = in_[(memory == 4 ? own.roll(0, 3) : memory) % 2].view.slice(
        0, 0, kind_ == 1 ? each_ : each_ * ranks());
    output_ = out_[(memory == 4 ? own.roll(0, 3) : memory) / 2].view.slice(0, 0, each_ * ranks());
    for (std::int64_t i = 0; i < in.size(); ++i) in(i) = input(mesh_.rank(), i);
    std::fill_n(output_.data(), output_.size(), -1);
    Counts sent;
    Counts received;
    for (int peer = 0; peer < ranks(); ++peer) {
      sent.push_back(rows_between(mesh_.rank(), peer));
      received.push_back(rows_between(peer, mesh_.rank()));
    }
    if (kind_ == 0) summed_ = sum_.start(in, output_, output_.shape());
    if (kind_ == 1) moved_ = gather_.start(in, output_, output_.shape());
    if (kind_ == 2) moved_ = rows_.start(in, sent, output_, received);
    if (kind_ == 3) met_ = barrier_.start();
  }

  /// Returns whether the output is right.
  bool finish() {
    summed_.wait();
    moved_.wait();
    met_.wait();
    Ints expected;
    for (std::int64_t i = 0; kind_ == 0 && i < output_.size(); ++i) {
      expected.push_back(0);
      for (int peer = 0; peer < ranks(); ++peer) expected.back() += input(peer, i);
    }
    for (int peer = 0; peer < ranks(); ++peer) {
      std::int64_t first = 0;
      for (int other = 0; kind_ == 2 && other < mesh_.rank(); ++other) first += rows_between(peer, other);
      const std::int64_t count = kind_ == 1 ? each_ : kind_ == 2 ? rows_between(peer, mesh_.rank()) : 0;
      for (std::int64_t i = 0; i < count; ++i) expected.push_back(input(peer, first + i));
    }
    expected.resize(static_cast<std::size_t>(output_.size()), -1);
    return std::equal(expected.begin(), expected.end(), output_.data());
  }

 private:
  int ranks() const { return mesh_.size(); }
  int input(int rank, std::int64_t i) const { return seed_ + 1'000'003 * rank + static_cast<int>(i); }
  std::int64_t rows_between(int from, int to) const { return each_ * ((seed_ + 3 * from + to) % 4) / 3; }

  Line mesh_;
  sw::Collective<int, 1, Line, sw::Sum> sum_;
  sw::Collective<int, 1, Line> gather_;
  sw::RowExchange<int, 1, Line> rows_;
  sw::Barrier<Line> barrier_;
  Room<int> in_[2];
  Room<int> out_[2];
  decltype(sum_)::Request summed_;
  decltype(gather_)::Request moved_;
  decltype(barrier_)::Request met_;
  sw::View<int, 1> output_;
  int kind_ = 0;
  int seed_ = 0;
  std::int64_t each_ = 0;
};

TEST_CASE("100,000 mixed calls with random delays give no wrong byte") {
  on_processes(4, [](MPI_Comm all) {
    const auto mesh =
        sw::mpi::make_mesh(all, Mesh{2, 2}, harness::config(), {.timeout = 15s, .staging_bytes = 1 << 20});
    const Line everyone(mesh.backend(), Mesh{4}, mesh.options());
    SoakCall calls[] = {{everyone, everyone},
                        {everyone, mesh.submesh<0>()},
                        {everyone, everyone},
                        {everyone, mesh.submesh<1>()}};
    Dice shared(9);
    Dice own(static_cast<unsigned>(mesh.rank()));
    const auto dawdle = [&] {
      if (own.roll(0, 999) == 0) std::this_thread::sleep_for(own.roll(0, 3000) * 1us);
    };
    int wrong = 0;
    for (int made = 0; made < 100'000 / sweep_thinning(); made += 4) {
      for (SoakCall& call : calls) dawdle(), call.start(shared, own);
      const int first = own.roll(0, 3);
      const int step = 1 + 2 * own.roll(0, 1);
      for (int i = 0; i < 4; ++i) dawdle(), wrong += calls[(first + i * step) % 4].finish() ? 0 : 1;
    }
    CHECK(wrong == 0);
  });
}

TEST_CASE("a stream of over 2 GiB, and an offset past 2^31" * doctest::test_suite("large")) {
  on_processes(3, [](MPI_Comm three) {
    // Rank 0 sends rank 2 the long stream, and rank 2 has rank 1's few bytes after it.
    constexpr std::int64_t words = (std::int64_t{1} << 28) + 1000;
    const Line mesh = line_of(three);
    const int rank = mesh.rank();
    const sw::detail::host::Memory memory(rank == 1 ? 8 : 8 * (words + 1), 8, false);
    auto* const values = reinterpret_cast<std::int64_t*>(memory.data());
    if (rank == 0) std::iota(values, values + words, 0);
    if (rank == 1) values[0] = words;
    const Counts sent{0, 0, rank == 0 ? 8 * words : rank == 1 ? 8 : 0};
    const Counts received = rank == 2 ? Counts{8 * words, 8, 0} : Counts(3);
    sw::all_to_all(mesh, sw::make_view(memory.data(), Shape{sent[2]}), sent,
                   sw::make_view(memory.data(), Shape{received[0] + received[1]}), received);
    std::int64_t wrong = 0;
    for (std::int64_t i = 0; rank == 2 && i <= words; ++i) wrong += values[i] != i ? 1 : 0;
    CHECK(wrong == 0);
  });
}

TEST_CASE("peak memory is the input, the output and the stated workspace" * doctest::test_suite("large")) {
  on_processes(4, [](MPI_Comm all) {
    using Rows = Sharding<Shard<0>>;
    using Columns = Sharding<Shard<1>>;
    constexpr std::int64_t slack = 12 << 20;  // the rings, MPI's own buffers, and rounding to huge pages
    const Line mesh = line_of(all);
    const bool shared = shares_memory(mesh);
    for (const auto& [rows, library] :
         {std::pair{4096, false}, {40960, false}, {4096, true}, {40960, true}}) {
      if (library && !shared) continue;
      // Peers' pages that a rank has touched count in its peak, so the library's tensors are counted by
      // owner.
      const auto owned = [] { return status_bytes("RssAnon") + segment_bytes(); };
      malloc_trim(0);  // pages that earlier tests freed would be used again, and not counted
      std::ofstream("/proc/self/clear_refs") << 5;
      const std::int64_t before = library ? owned() : status_bytes("VmRSS");
      const std::int64_t part = std::int64_t{rows} * 1024;
      const Room<int> in(mesh, part, library);
      const Room<int> out(mesh, part, library);
      std::iota(in.view.data(), in.view.data() + part, static_cast<int>(part * mesh.rank()));
      auto call = sw::prepare<int, Rows, Columns>(mesh, Shape{rows, 4096});
      call(sw::make_view(in.view.data(), Shape{rows / 4, 4096}),
           sw::make_view(out.view.data(), Shape{rows, 1024}));
      const std::int64_t extra = (library ? owned() : status_bytes("VmHWM")) - before - 8 * part;
      CHECK(call.workspace_bytes() <= (shared ? 0 : 24 << 20));
      CHECK(extra > -slack);
      CHECK(extra <= call.workspace_bytes() + slack);
      std::int64_t wrong = 0;
      for (std::int64_t i = 0; i < part; ++i)
        wrong += out.view.data()[i] != i / 1024 * 4096 + 1024 * mesh.rank() + i % 1024 ? 1 : 0;
      CHECK(wrong == 0);
    }
  });
}

/// MPI cannot be finalized after a death, so each survivor prints what it was told and ends.
TEST_CASE("a rank that is killed is named" * doctest::test_suite("death")) {
  MpiProcesses& processes = MpiProcesses::get();
  std::atomic<int>& told = processes.new_counter();
  const Line mesh = line_of(MPI_COMM_WORLD, harness::config(), {.timeout = 1s});
  sw::barrier(mesh);
  processes.meet();
  if (mesh.rank() == 1) std::raise(SIGKILL);
  std::printf("told: %s\n", error_of<sw::Error>([&] { sum_of_ranks(mesh); }).c_str());
  std::fflush(stdout);
  ++told;
  sw::detail::poll_for(10s, [&] { return told == mesh.size() - 1; });
  std::_Exit(0);
}

TEST_CASE("meshes, tensors and requests outlive MPI_Finalize, and peers learn of it") {  // the last
  const Line mesh = line_of(MPI_COMM_WORLD);
  const Line other = line_of(MPI_COMM_WORLD);
  const Room<int> values(mesh, 100'000, true);
  values.view(7) = 1;
  auto call = sw::prepare_all_reduce<int>(mesh, values.view.shape());
  call(values.view, values.view);
  decltype(call)::Request request;
  if (mesh.rank() == 0) {
    check_mentions(error_of<sw::PeerError>([&] { sw::barrier(other); }), {"has left"});
    request = call.start(values.view, values.view);
  }
  MPI_Finalize();
  CHECK(values.view(7) == 4);
  check_mentions(error_of<sw::UsageError>([&] { sw::barrier(mesh); }), {"after MPI_Finalize"});
  check_mentions(error_of<sw::UsageError>([&] { sw::mpi::make_mesh(MPI_COMM_WORLD, Mesh{4}); }),
                 {"before MPI_Finalize"});
}

}  // namespace
