// SPDX-License-Identifier: MIT
// Greedy generation and its benchmark, for any host back end.
#pragma once

#include <chrono>

#include "decoder.hpp"

namespace gpt2 {

struct Task {
  std::vector<int> prompt;
  int tokens = 0;
  int ranks = 0;
  int later_ranks = 0;  ///< after the reshard; 0 for none
  int reshard_after = 0;
  bool bench = false;

  int group_size() const { return std::max(ranks, later_ranks); }
  /// The last token is never fed back.
  std::int64_t positions() const { return std::ssize(prompt) + tokens - 1; }
};

/// The ranks of a group, and a mesh of its first few.
template <class Device>
struct Teams {
  Device all;
  std::optional<Device> few;  ///< empty on the other ranks

  const Device* of_size(int ranks) const { return ranks == all.size() ? &all : few ? &*few : nullptr; }
};

/// Adds tokens to `text`, which starts as the prompt, until `count` follow the prompt.
template <class Device, class Report>
void extend(Decoder<Device>& decoder, const Task& task, std::vector<int>& text, int count,
            const Report& report) {
  while (std::ssize(text) < std::ssize(task.prompt) + count) {
    const std::size_t cached = text.size() == task.prompt.size() ? 0 : text.size() - 1;
    const Choice choice = decoder.next(std::span(text).subspan(cached), static_cast<std::int64_t>(cached));
    text.push_back(choice.token);
    report(choice);
  }
}

/// Rank 0 prints a line for each token: its id, its logit, and how many ranks computed it.
template <class Device>
void generate(const Teams<Device>& teams, const Network& network, const Task& task) {
  const int rank = teams.all.rank();
  State state(network, task.positions(), task.ranks, rank);
  state.load();
  std::vector<int> text = task.prompt;
  const auto run_on = [&](int ranks, int count) {
    const Device* team = teams.of_size(ranks);
    if (team == nullptr) return;
    Decoder decoder(*team, network, state, std::ssize(task.prompt));
    extend(decoder, task, text, count, [&](const Choice& choice) {
      if (rank != 0) return;
      std::printf("%d\t%.4f\t%d\n", choice.token, choice.logit, team->size());
      std::fflush(stdout);
    });
  };
  if (task.later_ranks == 0) return run_on(task.ranks, task.tokens);

  run_on(task.ranks, task.reshard_after);
  state = state.resharded(teams.all, task.later_ranks);
  // Ranks that join have not seen the tokens so far.
  text.resize(task.prompt.size() + static_cast<std::size_t>(task.reshard_after));
  sw::mesh_broadcast(teams.all, sw::make_view(text.data(), sw::Shape{std::ssize(text)}));
  run_on(task.later_ranks, task.tokens);
}

/// Times decoding on one rank and on all, in turns. The prompt's own pass is not timed.
template <class Device>
void benchmark(const Teams<Device>& teams, const Network& network, const Task& task) {
  using Clock = std::chrono::steady_clock;
  constexpr int turns = 7;
  const int rank = teams.all.rank();
  const int sizes[] = {1, task.ranks};
  State states[] = {{network, task.positions(), sizes[0], rank}, {network, task.positions(), sizes[1], rank}};
  for (State& state : states) state.load();
  std::vector<double> speeds[2];
  for (int turn = 0; turn < turns; ++turn) {
    std::vector<int> texts[] = {task.prompt, task.prompt};
    for (int side = 0; side < 2; ++side) {
      sw::barrier(teams.all);
      const Device* team = teams.of_size(sizes[side]);
      if (team == nullptr) continue;
      Decoder decoder(*team, network, states[side], std::ssize(task.prompt));
      std::vector<Clock::time_point> times;
      extend(decoder, task, texts[side], task.tokens, [&](const Choice&) { times.push_back(Clock::now()); });
      speeds[side].push_back((task.tokens - 1) /
                             std::chrono::duration<double>(times.back() - times[0]).count());
    }
    if (rank == 0 && texts[0] != texts[1])
      throw std::runtime_error("one rank and several chose different tokens");
  }
  if (rank != 0) return;
  for (std::vector<double>& each : speeds) std::ranges::sort(each);
  std::printf("Tokens a second over %d turns, with OpenBLAS's %s kernels:\n", turns, openblas_get_corename());
  for (int side = 0; side < 2; ++side)
    std::printf("  on %d: median %.1f, from %.1f to %.1f\n", sizes[side], speeds[side][turns / 2],
                speeds[side][0], speeds[side].back());
  std::printf("Speed-up: %.2f\n", speeds[1][turns / 2] / speeds[0][turns / 2]);
}

}  // namespace gpt2
