// SPDX-License-Identifier: MIT
// What the typed suites ask of a back end. Each harness_NAME header defines, in this namespace:
//   Backend, options(), launch(grid, body, options)
//   thinning           large sweeps run one case in this many
//   short_timeout_ms   the deadline in tests that wait for one to pass
//   on_host            whether calls take the test's own memory, and are complete when they return
//   most_ranks()       the most ranks that a launch can have here
//   in_one_process()   whether ranks share the test's variables
//   Counter            an integer from 0, made outside a launch; ranks share it if shares_counters()
//   share(values)      after a launch, gives every process the entries that the other ranks wrote
#pragma once

#include <atomic>
#include <cstdlib>
#include <string_view>
#include <utility>
#include <vector>

namespace harness {

using ByRank = std::vector<std::vector<double>>;

/// Most tensors of the suites are small enough to be eager, so they also run with SHARDWRIGHT_TEST_EAGER=0.
inline bool eager() {
  const char* value = std::getenv("SHARDWRIGHT_TEST_EAGER");
  return value == nullptr || value != std::string_view("0");
}

/// What a back end may leave out unless a test needs it.
struct Demands {
  bool ordered_reductions = false;
  bool checks = false;
};
inline Demands demands;

/// Sets a demand for as long as it lives.
class Demand {
 public:
  explicit Demand(bool& flag) : flag_(flag), before_(std::exchange(flag, true)) {}
  Demand(const Demand&) = delete;
  Demand& operator=(const Demand&) = delete;
  ~Demand() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

}  // namespace harness
