// SPDX-License-Identifier: MIT
// Ranks as processes, which is the only way to have several on one GPU. Every process runs the same tests in
// the same order, and process r is rank r of every launch that has one. They meet through files in a folder.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>

#include "support/gpu_ranks.cuh"
#include "support/harness.hpp"

namespace testing {

class ProcessRanks {
 public:
  /// SHARDWRIGHT_TEST_PROCESS is "RANK COUNT FOLDER".
  static const char* setting() { return std::getenv("SHARDWRIGHT_TEST_PROCESS"); }

  /// Never destroyed: at exit, CUDA may be gone before it.
  static ProcessRanks& get() {
    static auto* const ranks = new ProcessRanks;
    return *ranks;
  }

  int rank() const { return rank_; }
  int count() const { return count_; }

  /// The first `ranks` processes' back end, or null on the others. Communicators are slow to make, so they
  /// are kept.
  const shardwright::detail::nccl::Backend* backend(int ranks, shardwright::nccl::Config config) {
    if (ranks > count_)
      skip(shardwright::detail::text({"this needs ", ranks, " processes, and there are ", count_}));
    const auto [entry, is_new] = backends_.try_emplace({ranks, config.ordered_reductions, config.checked});
    if (is_new) {
      ncclComm_t part = nullptr;
      ok(ncclCommSplit(world_->communicator, rank_ < ranks ? 0 : NCCL_SPLIT_NOCOLOR, rank_, &part, nullptr));
      config.stream = world_->stream;
      if (part != nullptr) {
        entry->second.emplace(part, config, shardwright::Options{}.timeout);
        ok(ncclCommDestroy(part));
      }
    }
    return entry->second ? &*entry->second : nullptr;
  }

  void share(harness::ByRank& values) {
    ++meetings_;
    for (std::size_t r = 0; r < values.size(); ++r) {
      if (static_cast<int>(r) == rank_)
        post({reinterpret_cast<const char*>(values[r].data()), values[r].size() * sizeof(double)});
    }
    for (std::size_t r = 0; r < values.size(); ++r) {
      const std::string bytes = fetch(static_cast<int>(r));
      values[r].resize(bytes.size() / sizeof(double));
      bytes.copy(reinterpret_cast<char*>(values[r].data()), bytes.size());
    }
  }

  void meet() {
    harness::ByRank nothing(static_cast<std::size_t>(count_));
    share(nothing);
  }

 private:
  ProcessRanks() {
    std::istringstream words(setting());
    std::getline(words >> rank_ >> count_ >> std::ws, folder_);
    if (device_count() == 0) skip("there is no GPU");
    ncclUniqueId id;
    if (rank_ == 0) {
      ok(ncclGetUniqueId(&id));
      post({id.internal, sizeof(id.internal)});
    }
    fetch(0).copy(id.internal, sizeof(id.internal));
    world_.emplace(rank_ % device_count(), rank_, count_, id, true);
  }

  std::string path(int rank) const { return shardwright::detail::text({folder_, "/", meetings_, ".", rank}); }

  void post(std::string_view bytes) const {
    std::ofstream(path(rank_) + ".part", std::ios::binary) << bytes;
    std::filesystem::rename(path(rank_) + ".part", path(rank_));
  }

  std::string fetch(int rank) const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
    while (!std::filesystem::exists(path(rank))) {
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error("process " + std::to_string(rank) + " did not come");
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    std::ifstream file(path(rank), std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  int rank_ = 0;
  int count_ = 1;
  std::string folder_;
  long meetings_ = 0;
  std::optional<GpuRank> world_;
  std::map<std::tuple<int, bool, bool>, std::optional<shardwright::detail::nccl::Backend>> backends_;
};

}  // namespace testing
