// SPDX-License-Identifier: MIT
// What every prepared call promises about its workspace, its timeout and allocation, tried on each of them.
#include <barrier>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/trial.hpp"

namespace {

using namespace testing;
using namespace std::chrono_literals;
using sw::Mesh, sw::Shape;
using Operand = PreparedCall::Operand;

/// Each breaks one rule. There are equally many on every rank.
std::vector<std::pair<std::string, Workspace>> bad_workspaces(Trial& trial) {
  const std::int64_t bytes = trial.call.workspace_bytes;
  std::vector<std::pair<std::string, Workspace>> bad;
  bad.emplace_back("a byte too short",
                   trial.workspace().first(static_cast<std::size_t>(bytes - (bytes > 0))));
  for (const int offset : {1, 4, 8})
    bad.emplace_back("misaligned by " + std::to_string(offset), trial.workspace(offset));
  for (std::size_t i = 0; i < trial.pointers.size(); ++i) {
    const Operand& operand = trial.call.operands[i];

    const auto over = [&](const char* end, std::int64_t offset) {
      // Nothing overlaps an empty operand, so a rank that has one breaks another rule.
      bad.emplace_back(end + std::to_string(i), operand.elements > 0
                                                    ? trial.workspace_at(trial.pointers[i], offset)
                                                    : trial.workspace(1));
    };
    over("over the start of operand ", -((bytes - 1) / 16 * 16));
    over("over the end of operand ", (operand.elements * 4 - 1) / 16 * 16);
  }
  return bad;
}

/// Whether any rank says so.
bool on_any_rank(const Line& mesh, bool holds) {
  auto count = filled(mesh, Shape{1}, holds ? 1.0F : 0.0F);
  sw::all_reduce(mesh, count.local());
  return read(mesh, count.local())[0] > 0;
}

void check_refusals(const Line& mesh, const CallKind& kind) {
  Trial trial(mesh, kind);
  const bool own = mesh.options().own_workspace;
  const std::vector<Floats> before = trial.contents();
  trial.run({.workspace = own ? Workspace() : trial.workspace()});
  const std::vector<Floats> after = trial.contents();
  trial.reset();

  const auto refusal = [&](const Resources& with) {
    return error_of<sw::UsageError>([&] { trial.run(with); });
  };
  for (const auto timeout : {0ms, -1ms})
    check_mentions(refusal({.workspace = trial.workspace(), .timeout = timeout}), {"timeout"});

  const bool needed_here = trial.call.workspace_bytes > 0;
  if (on_any_rank(mesh, needed_here)) {
    auto bad = bad_workspaces(trial);
    if (!own) bad.emplace_back("missing", Workspace());
    for (const auto& [fault, workspace] : bad) {
      const std::string what = "the workspace is " + fault;
      CAPTURE(what);
      // The mesh goes on only if all ranks refuse.
      check_mentions(needed_here ? refusal({.workspace = workspace}) : refusal({.timeout = 0ms}),
                     {needed_here ? "workspace" : "timeout"});
    }
  } else {
    CHECK(!kind.needs_scratch);
  }
  CHECK((trial.contents() == before));

  // A call that needs no workspace does not look at the one that it is given.
  float* const taken = trial.pointers.empty() ? nullptr : trial.pointers.back();
  const Workspace unused =
      taken == nullptr ? Workspace() : Workspace(reinterpret_cast<std::byte*>(taken) + 1, 3);
  trial.run({.workspace = needed_here ? trial.workspace(16) : unused});
  CHECK((trial.contents() == after));
}

TEST_CASE("every prepared call refuses a bad workspace or timeout, writes nothing, and goes on") {
  for (const bool own : {true, false}) {
    sw::Options options = harness::options();
    options.own_workspace = own;
    harness::launch(
        Mesh{PreparedCall::ranks},
        [&](const Line& mesh) {
          for (const CallKind& kind : every_prepared_call()) {
            CAPTURE(kind.name);
            CAPTURE(own);
            check_refusals(mesh, kind);
          }
        },
        options);
  }
}

TEST_CASE("no prepared call allocates, neither on the heap nor from the back end") {
  harness::launch(Mesh{PreparedCall::ranks}, [](const Line& mesh) {
    const long at_first = all_allocations();
    const sw::LocalTensor<float, 1, Line> tensor(mesh, Shape{1});
    if (harness::on_host || device_allocations != nullptr) CHECK(all_allocations() > at_first);

    for (const CallKind& kind : every_prepared_call()) {
      CAPTURE(kind.name);
      Trial trial(mesh, kind);
      const long before = all_allocations();
      trial.run({});
      trial.run({.workspace = trial.workspace(), .timeout = 60s});
      trial.run({});
      const long made = all_allocations() - before;
      CHECK(made == 0);
      trial.contents();  // waits for a back end that only enqueues
    }
  });
}

TEST_CASE("every prepared call gives up after a timeout of its own") {
  const harness::Demand checked(harness::demands.checks);
  for (const CallKind& kind : every_prepared_call()) {
    harness::Counter ready;
    harness::Counter over;
    // A call that waited for the mesh's 60 seconds would see its peers leave, which is another error.
    const auto await = [](const harness::Counter& counter, int count) {
      for (int naps = 0; counter < count && naps < 10'000; ++naps) std::this_thread::sleep_for(1ms);
    };
    harness::launch(Mesh{PreparedCall::ranks}, [&](const Line& mesh) {
      CAPTURE(kind.name);
      Trial trial(mesh, kind);
      trial.run({});
      trial.contents();
      ++ready;
      if (mesh.rank() != 0) return await(over, 1);
      await(ready, PreparedCall::ranks);
      CHECK_THROWS_AS((trial.run({.timeout = 20ms}), trial.contents(), wait_for_peer_kernels(mesh)),
                      sw::TimeoutError);
      ++over;
    });
  }
}

TEST_CASE("threads that are given the same workspace or output are refused" *
          doctest::skip(!harness::on_host || !harness::in_one_process())) {
  enum Shared { workspace, end_of_workspace, output };
  for (const CallKind& kind : every_prepared_call()) {
    for (const Shared shared : {workspace, end_of_workspace, output}) {
      if (!(shared == output ? kind.compares_outputs : kind.compares_workspaces)) continue;
      Trial* trials[PreparedCall::ranks] = {};
      std::atomic<int> refused = 0;
      std::barrier meeting(PreparedCall::ranks);  // not the mesh's, which fails
      bool tried = false;
      harness::launch(Mesh{PreparedCall::ranks}, [&](const Line& mesh) {
        Trial trial(mesh, kind);
        trials[mesh.rank()] = &trial;
        const std::vector<Floats> before = trial.contents();
        const Workspace own = trial.workspace();
        const std::vector<std::byte> own_before(own.begin(), own.end());
        meeting.arrive_and_wait();
        const auto smaller = std::min(trials[1]->call.workspace_bytes, trials[3]->call.workspace_bytes);
        const bool possible = shared == output ? !trial.pointers.empty() : smaller > 0;
        std::vector<float*> pointers = trial.pointers;
        Workspace given = own;
        if (mesh.rank() == 3 && possible && shared == output) pointers.back() = trials[1]->pointers.back();
        if (mesh.rank() == 3 && possible && shared != output)
          given = {trials[1]->workspace(shared == workspace ? 0 : (smaller - 1) / 16 * 16).data(),
                   given.size()};
        if (mesh.rank() == 0) tried = possible;
        if (possible && error_of<sw::UsageError>([&] {
                          trial.call.run(pointers, {.workspace = given});
                          if (mesh.rank() % 2 == 0)
                            sw::barrier(mesh);  // an eager call may end well on the other ranks
                        }).find("overlap") != std::string::npos)
          ++refused;
        meeting.arrive_and_wait();  // each rank's memory must outlast the others' calls
        if (mesh.rank() != 1) return;
        CAPTURE(kind.name);
        CHECK((trial.contents() == before));
        CHECK(std::ranges::equal(own, own_before));
      });
      CAPTURE(kind.name);
      CAPTURE(shared);
      CHECK(refused == (tried ? PreparedCall::ranks : 0));
      CHECK((tried || !kind.needs_scratch));
    }
  }
}

}  // namespace
