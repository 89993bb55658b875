// SPDX-License-Identifier: MIT
// Runs files of conformance cases against the library, on the back end that it was built for.
#include <filesystem>
#include <fstream>
#include <iostream>

#include "conformance/moe.hpp"
#include "conformance/redistribute.hpp"
#include "conformance/token_drop.hpp"

namespace conformance {
namespace {

namespace sw = shardwright;

void check_plan(const Json& line) {
  const PlanTraffic traffic = traffic_of(read_move(line), read_dims(line.at("shape")));
  expect(traffic.sent == traffic.received,
         {"ranks send ", traffic.sent, " elements but receive ", traffic.received});
  const auto bound = line.at("recv_bound").get<Index>();
  expect(line.at("partial").get<bool>() || traffic.most_received <= bound,
         {"a rank receives ", traffic.most_received, " elements; the bound is ", bound});
}

void expect_close(double value, const Json& expected, const char* what) {
  const bool close = expected.is_null() ? std::isinf(value)
                                        : std::abs(value - expected.get<double>()) <=
                                              1e-12 * std::abs(expected.get<double>());
  expect(close, {what, " is ", Json(value).dump(), ", not ", expected.dump()});
}

void check_cost(const Json& line) {
  const sw::MeshTopoInfo topology(Grid(read_dims(line.at("mesh"))), line.at("per_host").get<int>());
  for (int axis = 0; axis < topology.axes; ++axis) {
    expect_close(topology.bandwidth[axis], line.at("bandwidth").at(static_cast<std::size_t>(axis)),
                 "a bandwidth");
    expect_close(topology.latency[axis], line.at("latency").at(static_cast<std::size_t>(axis)), "a latency");
  }
  const auto name = line.at("fn").get<std::string>();
  if (name == "redistribute_cost") {
    const Index bytes = tensor_bytes(read_dims(line.at("shape")), line.at("itemsize").get<Index>());
    expect(bytes == line.at("bytes").get<Index>(), {"the tensor has ", bytes, " bytes"});
    return expect_close(axis_by_axis_cost(read_move(line), bytes, topology), line.at("cost_2_7"), "the cost");
  }
  expect(name == "allgather_cost" || name == "allreduce_cost" || name == "reduce_scatter_cost",
         {"unknown function ", name});
  const auto cost = name == "allgather_cost"   ? sw::allgather_cost
                    : name == "allreduce_cost" ? sw::allreduce_cost
                                               : sw::reduce_scatter_cost;
  expect_close(cost(line.at("gib").get<double>(), topology, line.at("axis").get<int>()), line.at("cost"),
               "the cost");
}

void check_drop_gather(const Json& line) {
  // As (before, dim, after), which leaves the row-major order as it is.
  const Dims shape = read_dims(line.at("shape"));
  const int dim = wrap_dim(line.at("dim").get<int>(), shape.count);
  expect(dim >= 0 && dim < shape.count, {"there is no dimension ", dim});
  Dims folded = make_dims(1, 1, 1);
  for (int d = 0; d < shape.count; ++d) folded[d < dim ? 0 : d == dim ? 1 : 2] *= shape[d];
  const sw::DynShape<3> whole(folded);
  harness::launch(sw::Mesh{line.at("world").get<int>()}, [&](const testing::Line& mesh) {
    auto tokens = testing::holding(mesh, whole, testing::counting<float>(whole.size(), 1));
    auto part = sw::pad_tensor<0>(mesh, sw::drop_tokens<1>(mesh, tokens.local()), 0);  // a dense copy
    expect(testing::read(mesh, part.local()) ==
               line.at("parts").at(static_cast<std::size_t>(mesh.rank())).get<std::vector<float>>(),
           {"rank ", mesh.rank(), " has the wrong part"});
    auto again = testing::filled(mesh, whole, 0.0F);
    sw::gather_tokens<1>(mesh, part.local(), again.local());
    expect(testing::read(mesh, again.local()) == testing::read(mesh, tokens.local()),
           {"rank ", mesh.rank(), " gathers the wrong tokens"});
  });
}

void check(const Json& line) {
  const std::string kind = line.value("kind", "");
  if (line.contains("fn")) {
    check_cost(line);
  } else if (line.contains("recv_bound")) {
    check_plan(line);
  } else if (token_drop::has_kind(kind)) {
    token_drop::check(line);
  } else if (kind == "route") {
    check_route(line);
  } else if (kind == "limit") {
    check_limit(line);
  } else if (kind == "drop_gather") {
    check_drop_gather(line);
  } else {
    expect(line.contains("checksums"), {"the line is in none of the known formats"});
    check_redistribute(line);
  }
}

/// Costs and plans are checked without any rank.
Index ranks_needed(const Json& line) {
  if (line.contains("fn") || line.contains("recv_bound")) return 0;
  return line.contains("mesh") ? read_dims(line.at("mesh")).product() : line.value("world", Index{1});
}

struct Tally {
  int passed = 0;
  int failed = 0;
  int skipped = 0;

  void run_file(const std::string& path) {
    std::ifstream file(path);
    int cases = 0;
    int number = 0;
    for (std::string source; !std::filesystem::is_directory(path) && std::getline(file, source);) {
      ++number;
      if (source.find_first_not_of(" \t\r") == std::string::npos) continue;
      ++cases;
      try {
        const Json line = Json::parse(source);
        if (const Index ranks = ranks_needed(line); ranks > harness::most_ranks()) {
          std::cout << "SKIPPED " << path << ":" << number << ": it needs " << ranks
                    << " ranks, and there can be " << harness::most_ranks() << "\n";
          ++skipped;
          continue;
        }
        check(line);
        ++passed;
      } catch (const std::exception& error) {
        std::cout << "FAILED " << path << ":" << number << ": " << error.what() << "\n";
        ++failed;
      }
    }
    if (cases > 0) return;
    std::cout << "FAILED " << path << ": " << (file.is_open() ? "it holds no cases" : "it cannot be opened")
              << "\n";
    ++failed;
  }
};

}  // namespace
}  // namespace conformance

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: tools/conformance [--backend NAME] FILE...\n";
    return 2;
  }
  conformance::Tally tally;
  for (int i = 1; i < argc; ++i) tally.run_file(argv[i]);
  std::cout << tally.passed << " passed, " << tally.failed << " failed, " << tally.skipped << " skipped\n";
  constexpr int all_skipped = 77;
  return tally.failed > 0 ? 1 : tally.passed == 0 ? all_skipped : 0;
}
