// SPDX-License-Identifier: MIT
// The Direct planner's traffic, against the lower bound and against PyTorch's planners.
#include <doctest/doctest.h>

#include <cmath>
#include <fstream>

#include "conformance/cases.hpp"

namespace {

using namespace conformance;

TEST_CASE("traffic is at the bound, and below PyTorch's") {
  std::ifstream file(SHARDWRIGHT_DATA "/plans.jsonl");
  double log_ratios[2] = {};
  int counts[2] = {};

  for (std::string source; std::getline(file, source);) {
    const Json line = Json::parse(source);
    const bool partial = line.at("partial").get<bool>();
    const PlanTraffic traffic = traffic_of(read_move(line), read_dims(line.at("shape")));
    CAPTURE(line.at("id").get<int>());
    CHECK(traffic.sent == traffic.received);
    if (!partial) CHECK(traffic.most_received == line.at("recv_bound").get<Index>());
    double best = INFINITY;
    for (const char* planner : {"default", "min_cost", "flattened"})
      best = std::min(best, line.at(planner).at("recv").get<double>());
    const auto busiest = static_cast<double>(greater(traffic.most_sent, traffic.most_received));
    CHECK(busiest <= 1.01 * best);
    if (line.at("recv_bound") == 0 || line.contains("src_split") || line.contains("dst_split")) continue;
    log_ratios[partial ? 1 : 0] += std::log(busiest / best);
    ++counts[partial ? 1 : 0];
  }
  REQUIRE((counts[0] > 300 && counts[1] > 150));
  const double plain = std::exp(log_ratios[0] / counts[0]);
  const double partial = std::exp(log_ratios[1] / counts[1]);
  MESSAGE("busiest rank / PyTorch's best: ", plain, " over ", counts[0], " plain cases, ", partial, " over ",
          counts[1], " with Partial");
  CHECK(plain <= 0.73);
  CHECK(partial <= 0.93);
}

}  // namespace
