// SPDX-License-Identifier: MIT
// Real communicators take seconds to make, so a rank keeps them from one launch to the next.
#pragma once

#include <map>

#include "support/team.cuh"

namespace testing {

class KeptMeshes {
  using Backend = shardwright::detail::nccl::Backend;

 public:
  explicit KeptMeshes(const Teammate& own)
      : world_(own.device(), own.rank, own.count, own.new_id(), nccl_config(true)) {}

  /// The first ranks run the body, and all learn how it went. If any threw, all do, so that they leave the
  /// test together. A mesh that failed is not used again.
  template <class MeshType, class Body>
  void launch(const Teammate& own, const MeshType& grid, const Body& body, shardwright::nccl::Config config,
              const shardwright::Options& options) {
    namespace sw = shardwright;
    if (grid.size() > own.count)
      skip(sw::detail::text({"this needs ", grid.size(), " processes, and there are ", own.count}));
    ok(cudaSetDevice(own.device()));
    config.stream = world_.stream;
    const auto [entry, is_new] =
        backends_.try_emplace({grid.size(), config.ordered_reductions, config.checked, options.timeout});
    std::string outcome = "went well";
    std::exception_ptr error;
    try {
      if (is_new) entry->second = connect(own.rank < grid.size(), config, options.timeout);
      if (entry->second) {
        auto mesh =
            sw::detail::nccl::with_axes(sw::nccl::DeviceMesh<MeshType>(*entry->second, grid, options));
        body(mesh);
        // In the checked mode, a call that one rank refused would count in the next test.
        if (!sw::detail::goes_well([&] { mesh.backend().check(); })) {
          outcome = "spoiled";
        } else {
          sw::nccl::synchronize(mesh);
          if (config.checked) outcome = "spoiled";
        }
      }
    } catch (...) {
      error = std::current_exception();
      outcome = "threw";
    }
    const std::vector<std::string> outcomes = own.gather(outcome);
    if (std::ranges::count(outcomes, "went well") < own.count) backends_.erase(entry);
    if (error) std::rethrow_exception(error);
    if (const auto first = std::ranges::find(outcomes, "threw"); first != outcomes.end())
      throw sw::PeerError(sw::detail::text({"rank ", first - outcomes.begin(), " threw"}));
  }

 private:
  std::optional<Backend> connect(bool is_member, const shardwright::nccl::Config& config,
                                 std::chrono::milliseconds timeout) const {
    ncclComm_t part = nullptr;
    ok(ncclCommSplit(world_.communicator, is_member ? 0 : NCCL_SPLIT_NOCOLOR, 0, &part, nullptr));
    if (part == nullptr) return std::nullopt;
    const Backend backend(part, config, {.timeout = timeout});
    ok(ncclCommDestroy(part));
    return backend;
  }

  GpuRank world_;
  std::map<std::tuple<int, bool, bool, std::chrono::milliseconds>, std::optional<Backend>> backends_;
};

}  // namespace testing
