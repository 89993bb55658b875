// SPDX-License-Identifier: MIT
// Sends, receives and shifts.
#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/typed_move.hpp"

namespace point_to_point_test {

using namespace testing;
using namespace std::chrono_literals;
using sw::Mesh, sw::Shape;
using Sender = sw::Sender<float, 2, Line>;
using Receiver = sw::Receiver<float, 2, Line>;

TEST_CASE("two ranks talk while the others stay out, with any strides and any smaller shape") {
  harness::launch(Mesh{4}, [](const Line& mesh) {
    if (mesh.rank() % 2 == 0) return;
    const Shape largest{300, 70};
    Sender send = mesh.rank() == 3 ? sw::prepare_send<float>(mesh, largest, 1) : Sender();
    Receiver recv = mesh.rank() == 1 ? sw::prepare_recv<float>(mesh, largest, 3) : Receiver();
    for (const std::int64_t rows : {300, 1, 0, 9, 90, 300}) {
      const std::int64_t columns = rows == 9 ? 2 : 70;
      const Floats values = counting<float>(rows * columns, rows);
      auto dense = holding(mesh, Shape{rows, columns}, values);
      auto wide = filled(mesh, Shape{columns, 2 * rows}, -1.0F);
      const auto strided = wide.local().slice(1, 0, rows, 2).permute({1, 0});
      const long before = allocations;
      for (int turn = 0; turn < 3; ++turn) mesh.rank() == 3 ? send(dense.local()) : recv(strided);
      if (!harness::demands.checks) CHECK(allocations == before);
      if (mesh.rank() == 1) {
        const Floats all = read(mesh, wide.local());
        CHECK(std::ranges::count(all, -1.0F) == rows * columns);
        if (rows > 1) CHECK(all[2] == values[static_cast<std::size_t>(columns)]);
        sw::send(mesh, strided, 3);
      } else {
        write(mesh, dense.local(), Floats(values.size(), -2));
        sw::recv(mesh, dense.local(), 1);
        CHECK((read(mesh, dense.local()) == values));
      }
    }
  });
}

TEST_CASE("rings and exchanges of any length end, whatever is started or waited for first") {
  for (const int ranks : {2, 3, 5}) {
    sw::Options options = harness::options();
    options.background_progress = ranks == 3;
    const auto body = [&](const Line& mesh) {
      const int next = (mesh.rank() + 1) % ranks;
      const int last = (mesh.rank() + ranks - 1) % ranks;
      const int count = ranks == 2 ? 20 : 2;
      std::vector<sw::LocalTensor<float, 2, Line>> sent;
      std::vector<sw::LocalTensor<float, 2, Line>> received;
      std::vector<Sender> sends;
      std::vector<Receiver> receives;
      for (int i = 0; i < count; ++i) {
        const Shape shape{i % 2 == 0 ? 3 : 50, 60};
        sent.push_back(filled(mesh, shape, static_cast<float>(100 * mesh.rank() + i)));
        received.push_back(filled(mesh, shape, -1.0F));
        sends.push_back(sw::prepare_send<float>(mesh, shape, next));
        receives.push_back(sw::prepare_recv<float>(mesh, shape, last));
      }
      for (const bool sends_first : {true, false}) {
        std::vector<Sender::Request> requests;
        for (const bool sending : {sends_first, !sends_first})
          for (std::size_t i = 0; i < sends.size(); ++i)
            requests.push_back(sending ? sends[i].start(sent[i].local())
                                       : receives[i].start(received[i].local()));
        if (sends_first) requests[sends.size() - 1].wait();
        while (!requests.back().test()) std::this_thread::yield();
        requests.clear();
        for (std::size_t i = 0; i < sends.size(); ++i) {
          const auto size = static_cast<std::size_t>(sent[i].local().size());
          CHECK((read(mesh, received[i].local()) ==
                 Floats(size, static_cast<float>(100 * last + static_cast<int>(i)))));
          write(mesh, received[i].local(), Floats(size, -1));
        }
      }
    };
    harness::launch(Mesh{ranks}, body, options);
  }
}

TEST_CASE("long messages of changing lengths arrive whole" * doctest::skip(!harness::on_host)) {
  const auto body = [](const Line& mesh) {
    const Shape largest{1200, 1001};
    auto send = sw::prepare_send<float>(mesh, largest, 1 - mesh.rank());
    auto receive = sw::prepare_recv<float>(mesh, largest, 1 - mesh.rank());
    for (const int rows : {17, 1200, 1, 70, 300}) {
      Floats sent = counting<float>(std::int64_t{rows} * 1001, rows + mesh.rank());
      Floats received(sent.size());
      auto request = send.start(sw::make_view(sent.data(), Shape{rows, 1001}));
      receive(sw::make_view(received.data(), Shape{rows, 1001}));
      request.wait();
      CHECK((received == counting<float>(std::ssize(sent), rows + 1 - mesh.rank())));
    }
  };
  harness::launch(Mesh{2}, body, {});
}

TEST_CASE("peers count within the mesh at hand, and do not disturb its collectives") {
  harness::launch(Mesh{2, 2}, [](const auto& mesh) {
    const Line column = mesh.submesh(0);
    auto own = filled(mesh, Shape{1, 1}, static_cast<float>(mesh.rank()));
    auto other = filled(mesh, Shape{1, 1}, -1.0F);
    auto received = sw::prepare_recv<float>(column, Shape{1, 1}, 1 - column.rank()).start(other.local());
    sw::send(column, own.local(), 1 - column.rank());
    received.wait();
    sw::all_reduce(column, own.local());
    CHECK(read(mesh, other.local()) == Floats{static_cast<float>(mesh.rank() ^ 2)});
    CHECK(read(mesh, own.local()) == Floats{static_cast<float>(mesh.rank() + (mesh.rank() ^ 2))});
  });
}

TEST_CASE("a bad peer or view is refused, and a mismatch is named before anything is written") {
  const harness::Demand checked(harness::demands.checks);
  for (const std::int64_t size : {3, 9000}) {
    harness::launch(Mesh{3}, [&](const Line& mesh) {
      auto x = filled(mesh, Shape{1, size + mesh.rank()}, static_cast<float>(mesh.rank()));
      for (const int peer : {-1, 3, mesh.rank()})
        check_mentions(error_of<sw::UsageError>([&] { sw::send(mesh, x.local(), peer); }),
                       {"send", "another rank"});
      if (mesh.rank() == 1) return;
      const auto too_long = [&] {
        mesh.rank() == 0 ? sw::prepare_send<float>(mesh, Shape{1, 2}, 2)(x.local())
                         : sw::prepare_recv<float>(mesh, Shape{1, 2}, 0)(x.local());
      };
      check_mentions(error_of<sw::ShapeError>(too_long),
                     {"exceeds (1, 2)", mesh.rank() == 0 ? "rank 0 of 3" : "rank 2 of 3"});
      const auto unequal = [&] {
        mesh.rank() == 0 ? sw::send(mesh, x.local(), 2) : sw::recv(mesh, x.local(), 0);
      };
      check_mentions(error_of<sw::MismatchError>(unequal),
                     {"send and recv from 0 to 2", size == 3 ? "(1, 3)" : "(1, 9000)",
                      size == 3 ? "(1, 5)" : "(1, 9002)"});
      if (harness::on_host) CHECK(read(mesh, x.local()).front() == static_cast<float>(mesh.rank()));
    });
  }
}

TEST_CASE("a peer that does not come is named" * doctest::skip(!harness::shares_counters())) {
  const harness::Demand checked(harness::demands.checks);
  for (const bool sends : {false, true}) {
    harness::Counter over;
    harness::launch(Mesh{3}, [&](const Line& mesh) {
      for (int naps = 0; mesh.rank() != 0 && over == 0 && naps < 20'000; ++naps)
        std::this_thread::sleep_for(1ms);
      if (mesh.rank() != 0) return;
      auto x = filled(mesh, Shape{1, 3}, 1.0F);
      const auto call = [&] {
        sends ? sw::send(mesh, x.local(), 2, {.timeout = 200ms})
              : sw::recv(mesh, x.local(), 2, {.timeout = 200ms});
      };
      check_mentions(error_of<sw::TimeoutError>(call), {"rank 2"});
      ++over;
    });
  }
}

TEST_CASE("a send that waits behind others keeps its own deadline" * doctest::skip(!harness::on_host)) {
  const harness::Demand checked(harness::demands.checks);
  harness::Counter over;
  harness::launch(Mesh{2}, [&](const Line& mesh) {
    for (int naps = 0; mesh.rank() != 0 && over == 0 && naps < 20'000; ++naps)
      std::this_thread::sleep_for(1ms);
    if (mesh.rank() != 0) return;
    auto x = filled(mesh, Shape{1, 3}, 1.0F);
    std::vector<Sender::Request> requests(10);
    for (Sender::Request& request : requests)
      (void)(request = sw::prepare_send<float>(mesh, Shape{1, 3}, 1).start(x.local()));
    check_mentions(error_of<sw::TimeoutError>([&] { sw::send(mesh, x.local(), 1, {.timeout = 100ms}); }),
                   {"100 ms"});
    ++over;
  });
}

TEST_CASE("a shift goes along one axis, by any offset, with blocks of any length") {
  harness::launch(Mesh{2, 3}, [](const auto& mesh) {
    const auto block_of = [](int rank) { return counting<float>(rank % 4 * 3 * 40, 1000 * rank); };
    const auto in = holding(mesh, Shape{mesh.rank() % 4 * 3, 40}, block_of(mesh.rank()));
    for (const auto& [axis, offset] : {std::pair{1, 1}, {-1, -1}, {0, 5}, {1, 3}}) {
      const int from =
          axis == 0 ? (mesh.rank() + 3) % 6 : mesh.coordinate(0) * 3 + (mesh.coordinate(1) - offset + 3) % 3;
      auto out = filled(mesh, Shape{from % 4 * 3, 40}, -1.0F);
      offset == 1 ? sw::prepare_shift<float>(mesh, Shape{9, 40}, axis).start(in.local(), out.local()).wait()
                  : sw::shift(mesh, in.local(), out.local(), axis, offset);
      CHECK((read(mesh, out.local()) == block_of(from)));
    }
    auto out = filled(mesh, Shape{9, 39}, -1.0F);
    check_mentions(error_of<sw::UsageError>([&] { sw::shift(mesh, in.local(), out.local(), 2); }),
                   {"no axis 2"});
    check_mentions(error_of<sw::ShapeError>([&] { sw::shift(mesh, in.local(), out.local()); }), {"(9, 39)"});
  });
}

TEST_CASE("a shift whose output is not as long as the sender's input is a mismatch") {
  const harness::Demand checked(harness::demands.checks);
  harness::launch(Mesh{2}, [](const Line& mesh) {
    const auto in = filled(mesh, Shape{2 + mesh.rank(), 1}, 1.0F);
    auto out = filled(mesh, Shape{2 + mesh.rank(), 1}, -1.0F);
    check_mentions(error_of<sw::MismatchError>([&] { sw::shift(mesh, in.local(), out.local()); }),
                   {"sends", "expects"});
  });
}

}  // namespace point_to_point_test
