// SPDX-License-Identifier: MIT
// Small calls on threads, which travel with their handshake: among few ranks, and along a chain among many.
#include <atomic>
#include <complex>
#include <cstring>
#include <random>
#include <shardwright/shardwright.hpp>

#include "support/checks.hpp"
#include "support/thinning.hpp"

namespace {

namespace sw = shardwright;
using namespace testing;
using namespace std::chrono_literals;
using sw::Mesh, sw::Shape;

constexpr int few_and_many[] = {2, 8, 9, 19};

/// Of rounded terms, so that any other order of additions would show.
template <class T, class Reduction>
void check_same_bits(const auto& mesh) {
  std::mt19937 dice(static_cast<unsigned>(mesh.rank()));
  const auto direct = mesh.with_options({.eager = false});
  for (const std::int64_t rows : {0, 1, 3, 10}) {
    std::vector<T> terms(static_cast<std::size_t>(rows * 3));
    for (T& term : terms) term = static_cast<T>(static_cast<float>(350 + dice() % 2000) / 700.0F);
    std::vector<T> expected = terms;
    std::vector<T> got = terms;
    const auto in = sw::make_view(terms.data(), Shape{rows, 3});
    sw::all_reduce<Reduction>(direct, in, sw::make_view(expected.data(), Shape{rows, 3}));
    sw::all_reduce<Reduction>(mesh, in.permute({1, 0}),
                              sw::make_view(got.data(), Shape{rows, 3}).permute({1, 0}));
    sw::all_reduce<Reduction>(mesh, in);
    for (const std::vector<T>* result : {&got, &terms})
      CHECK((rows == 0 || std::memcmp(result->data(), expected.data(), expected.size() * sizeof(T)) == 0));
  }
}

TEST_CASE("an eager all-reduce gives the bits of the direct one") {
  for (const int ranks : few_and_many)
    sw::threads::launch(Mesh{ranks}, [](const auto& mesh) {
      check_same_bits<float, sw::Sum>(mesh);
      check_same_bits<sw::BFloat16, sw::Avg>(mesh);
      check_same_bits<sw::Half, sw::Max>(mesh);
      check_same_bits<std::int8_t, sw::Avg>(mesh);
      check_same_bits<std::complex<float>, sw::Product>(mesh);
    });
}

TEST_CASE("a rank may end a call, and start many more, before its peer has looked at it") {
  constexpr int calls = 8;
  std::atomic<bool> is_ahead{false};
  sw::threads::launch(Mesh{2}, [&](const auto& mesh) {
    int values[2 * calls];
    std::vector<typename decltype(sw::prepare_all_reduce<int>(mesh, Shape<>{}))::Request> requests;
    for (int i = 0; i < 2 * calls; ++i) {
      if (i == calls && mesh.rank() == 1)
        while (!is_ahead) std::this_thread::yield();
      const auto value = sw::make_view(&(values[i] = i), Shape<>{});
      requests.push_back(sw::prepare_all_reduce<int>(mesh, Shape<>{}).start(value, value));
      if (i < calls && mesh.rank() == 0) requests.back().wait();
    }
    is_ahead = true;
    for (auto& request : requests) request.wait();
    for (int i = 0; i < 2 * calls; ++i) CHECK(values[i] == 2 * i);
  });
}

TEST_CASE("calls that need no peers between eager ones cost no slot") {
  for (const int ranks : {2, 9})
    sw::threads::launch(Mesh{ranks}, [&](const auto& mesh) {
      int wrong = 0;
      for (int step = 0; step < 2000 / sweep_thinning(); ++step) {
        int value = step;
        for (int i = 0; i < 15; ++i) sw::distribute<sw::Replicated<1>>(mesh, sw::make_view(&value, Shape{1}));
        sw::all_reduce(mesh, sw::make_view(&value, Shape{1}));
        wrong += value != step * ranks ? 1 : 0;
      }
      CHECK(wrong == 0);
    });
}

TEST_CASE("no rank leaves a barrier before all have come") {
  for (const int ranks : few_and_many) {
    std::atomic<int> arrivals{0};
    sw::threads::launch(Mesh{ranks}, [&](const auto& mesh) {
      for (int late = 0; late < ranks; ++late) {
        if (mesh.rank() == late) std::this_thread::sleep_for(1ms);
        ++arrivals;
        sw::barrier(mesh);
        CHECK(arrivals >= (late + 1) * ranks);
      }
    });
  }
}

TEST_CASE("whichever rank disagrees, it is named, and no output is written") {
  enum Fault { count, size, operation, option, faults };
  for (const int ranks : {2, 17}) {
    for (const int odd : {0, 1, ranks / 2, ranks - 1}) {
      for (int fault = 0; fault < faults; ++fault) {
        std::vector<std::vector<int>> outputs(static_cast<std::size_t>(ranks), std::vector<int>(4000));
        const auto body = [&](const auto& mesh) {
          const bool is_odd = mesh.rank() == odd;
          const std::vector<int> terms(4000, 1);
          const Shape shape{is_odd && fault == count ? 5 : is_odd && fault == size ? 4000 : 4};
          const auto out = sw::make_view(outputs.begin()[mesh.rank()].data(), shape);
          if (is_odd && fault == operation) return sw::mesh_broadcast(mesh, out);
          sw::all_reduce(mesh.with_options({.eager = !is_odd || fault != option}),
                         sw::make_view(terms.data(), shape), out);
        };
        const std::string name = "rank " + std::to_string(odd) + " ";
        check_mentions(error_of<sw::MismatchError>([&] { sw::threads::launch(Mesh{ranks}, body); }),
                       {name.c_str()});
        for (const std::vector<int>& output : outputs) CHECK(output[0] == 0);
      }
    }
  }
}

TEST_CASE("a chain names the rank that does not come, or that starts the call and leaves it unattended") {
  for (const bool starts : {false, true}) {
    const int late = starts ? 8 : 11;
    std::atomic<int> told{0};
    const std::string ending = "rank " + std::to_string(late) + ", which has not come";
    sw::threads::launch(Mesh{19}, [&](const auto& mesh) {
      auto barrier = sw::prepare_barrier(mesh);
      barrier();
      if (mesh.rank() != late) {
        check_mentions(error_of<sw::TimeoutError>([&] { barrier({.timeout = 500ms}); }), {ending.c_str()});
        ++told;
        return;
      }
      const auto request = starts ? barrier.start() : typename decltype(barrier)::Request();
      while (told < 18) std::this_thread::sleep_for(1ms);
    });
  }
}

TEST_CASE("a call that all have made succeeds, although a peer throws right after it") {
  for (const int ranks : {2, 9}) {
    for (int attempt = 0; attempt < 50; ++attempt) {
      std::atomic<int> passed{0};
      CHECK_THROWS_AS(sw::threads::launch(Mesh{ranks},
                                          [&](const auto& mesh) {
                                            sw::barrier(mesh);
                                            ++passed;
                                            if (mesh.rank() == 1) throw std::range_error("gave up");
                                          }),
                      std::range_error);
      CHECK(passed == ranks);
    }
  }
}

}  // namespace
