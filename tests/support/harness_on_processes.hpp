// SPDX-License-Identifier: MIT
// What the harnesses whose ranks are processes have in common. Each defines Processes, Config, RealBackend
// and connect before it includes this. SHARDWRIGHT_TEST_MEMORY says where tensors are:
//   shared (or unset)   in shared memory
//   mixed               by chance shared or private, so calls go through the rings, or push, or pull
//   off                 private, with no shared memory at all
#pragma once

#include <map>
#include <random>

#include "support/allocations.hpp"
#include "support/harness.hpp"

namespace harness {

inline bool memory_is(std::string_view setting) {
  const char* value = std::getenv("SHARDWRIGHT_TEST_MEMORY");
  return setting == (value == nullptr ? "shared" : value);
}

inline Config config() { return {.shared_bytes = memory_is("off") ? 0 : INT64_MAX}; }

class Backend : public RealBackend {
 public:
  explicit Backend(RealBackend real) : RealBackend(std::move(real)) {}

  Backend subset(std::span<const int> members, const shardwright::Options& options) const {
    return Backend(RealBackend::subset(members, options));
  }
  Memory allocate(std::int64_t bytes, std::int64_t alignment, bool zeroed) const {
    ++testing::allocations;
    static const bool mixed = memory_is("mixed");
    static std::mt19937 dice(static_cast<unsigned>(Processes::get().rank()));
    return RealBackend::allocate(bytes, alignment, zeroed, !mixed || dice() % 2 == 0);
  }
};

inline constexpr int thinning = 8;
inline constexpr bool on_host = true;
inline constexpr int short_timeout_ms = 1000;

inline int most_ranks() { return Processes::get().count(); }
inline bool in_one_process() { return false; }
inline bool shares_counters() { return true; }

class Counter {
 public:
  void operator++() { ++value_; }
  operator int() const { return value_; }

 private:
  std::atomic<int>& value_ = Processes::get().new_counter();
};

inline void share(ByRank& values) {
  Processes& processes = Processes::get();
  const auto me = static_cast<std::size_t>(processes.rank());
  const auto all =
      processes.meet(me < values.size() ? std::string_view(reinterpret_cast<const char*>(values[me].data()),
                                                           values[me].size() * sizeof(double))
                                        : "");
  for (std::size_t r = 0; r < values.size(); ++r) {
    values[r].resize(all[r].size() / sizeof(double));
    all[r].copy(reinterpret_cast<char*>(values[r].data()), all[r].size());
  }
}

/// So little staging that even small moves go in several pieces.
inline shardwright::Options options() { return {.staging_bytes = 4096, .eager = eager()}; }

/// Carries an exception between processes, as the place of its type in the list and then its message. Types
/// that are likelier to be a cause than an effect come first.
template <class... Errors>
struct Courier {
  static std::string pack(const std::exception& error) {
    char place = 0;
    (void)((typeid(error) == typeid(Errors) || (++place, false)) || ...);
    return static_cast<char>(place % int{sizeof...(Errors)}) + std::string(error.what());
  }
  static void raise(std::string_view packed) {
    char place = 0;
    ((place++ == packed[0] ? throw Errors(std::string(packed.substr(1))) : void()), ...);
  }
};

/// Runs `work(communicator)` on the first `ranks` processes, and throws the first cause on all.
template <class Work>
void on_processes(int ranks, const Work& work) {
  namespace sw = shardwright;
  using Errors = Courier<std::runtime_error, std::range_error, sw::ShapeError, sw::UsageError, sw::LimitError,
                         sw::MismatchError, sw::TimeoutError, sw::PeerError>;
  testing::count_only_this_program = true;
  Processes& processes = Processes::get();
  const auto communicator = processes.communicator(ranks);
  processes.meet();
  std::string thrown;
  try {
    if (processes.rank() < ranks) work(communicator);
  } catch (const std::exception& error) {
    thrown = Errors::pack(error);
  } catch (...) {
    thrown = Errors::pack(std::runtime_error("a requirement failed"));
  }
  std::string_view cause;
  for (const std::string_view each : processes.meet(thrown))
    if (!each.empty() && (cause.empty() || each[0] < cause[0])) cause = each;
  if (!cause.empty()) Errors::raise(cause);
}

/// By their number of ranks. They outlive MPI_Finalize.
inline std::map<int, Backend> kept;

/// Tests of failures get a connection of their own, so that a rank really leaves. Others use one again, until
/// a launch on it fails.
template <class MeshType, class Body>
void launch(const MeshType& grid, const Body& body, const shardwright::Options& settings = options()) {
  try {
    on_processes(grid.size(), [&](const auto& communicator) {
      const auto known = demands.checks ? decltype(kept)::node_type() : kept.extract(grid.size());
      shardwright::DeviceMesh<Backend, MeshType> mesh(
          known ? known.mapped() : Backend(connect(communicator, config(), options())), grid, settings);
      body(mesh);
      if (!demands.checks) kept.emplace(grid.size(), mesh.backend());
    });
  } catch (...) {
    kept.clear();
    throw;
  }
}

}  // namespace harness
