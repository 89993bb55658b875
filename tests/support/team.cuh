// SPDX-License-Identifier: MIT
// Ranks that talk on the host, whatever has become of their communicators. They are processes, which is the
// only way to have several on one GPU, or else threads. Every process runs the same tests in the same order.
#pragma once

#include <barrier>
#include <filesystem>
#include <fstream>
#include <functional>

#include "support/gpu_ranks.cuh"

namespace testing {

struct Teammate {
  int rank = 0;
  int count = 1;
  /// Collective: every rank's bytes.
  std::function<std::vector<std::string>(const std::string&)> gather;

  int device() const { return rank % device_count(); }
  void meet() const { gather(""); }
  /// Collective.
  ncclUniqueId new_id() const {
    ncclUniqueId id = rank == 0 ? unique_id() : ncclUniqueId();
    gather({id.internal, sizeof(id.internal)})[0].copy(id.internal, sizeof(id.internal));
    return id;
  }
};

/// SHARDWRIGHT_TEST_PROCESS is "RANK COUNT FOLDER".
inline const char* process_setting() { return std::getenv("SHARDWRIGHT_TEST_PROCESS"); }

/// The processes meet through files in the folder. @pre There is a setting.
inline const Teammate& this_process() {
  static const Teammate process = [] {
    int rank = 0;
    int count = 1;
    std::string folder;
    std::istringstream words(process_setting());
    std::getline(words >> rank >> count >> std::ws, folder);
    need_gpus(1);
    const auto gather = [=, meeting = 0L](const std::string& own) mutable {
      const auto path = [&](int of) { return shardwright::detail::text({folder, "/", meeting, ".", of}); };
      std::ofstream(path(rank) + ".part", std::ios::binary) << own;
      std::filesystem::rename(path(rank) + ".part", path(rank));
      std::vector<std::string> all;
      for (int peer = 0; peer < count; ++peer) {
        if (!shardwright::detail::poll_for(std::chrono::minutes(5),
                                           [&] { return std::filesystem::exists(path(peer)); }))
          throw std::runtime_error("process " + std::to_string(peer) + " did not come");
        std::ifstream file(path(peer), std::ios::binary);
        all.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
      }
      ++meeting;
      return all;
    };
    return Teammate{rank, count, gather};
  }();
  return process;
}

/// Calls `body(teammate)` for this process if there are several, and else on `threads` threads.
template <class Body>
void on_team(int threads, const Body& body) {
  if (process_setting() != nullptr) return body(this_process());
  need_gpus(threads);
  std::vector<std::string> posted(static_cast<std::size_t>(threads));
  std::barrier barrier(threads);
  shardwright::detail::threads::Launcher(threads).run([&](int rank) {
    const auto gather = [&](const std::string& own) {
      posted[static_cast<std::size_t>(rank)] = own;
      barrier.arrive_and_wait();
      const std::vector<std::string> all = posted;
      barrier.arrive_and_wait();
      return all;
    };
    const std::shared_ptr<void> leave(nullptr, [&](void*) { barrier.arrive_and_drop(); });
    body(Teammate{rank, threads, gather});
  });
}

}  // namespace testing
