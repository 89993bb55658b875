// SPDX-License-Identifier: MIT
// Data-parallel training that loses a rank and goes on without it. Every rank has all the weights, so the
// survivors lack nothing. The result is checked against a serial run.
#include <csignal>
#include <iostream>
#include <shardwright/processes.hpp>

namespace sw = shardwright;

constexpr int first_size = 4, samples = 12, steps = 6;
constexpr std::size_t width = 1000;
using Values = std::array<std::int64_t, width>;

struct State {
  int step = 0;
  Values weights{};
};

/// Over this rank's share of the batch.
Values gradient(const State& state, int rank, int size) {
  Values sum{};
  for (int sample = rank; sample < samples; sample += size)
    for (std::size_t i = 0; i < width; ++i)
      sum[i] += (state.weights[i] + std::int64_t{sample} * state.step + static_cast<std::int64_t>(i)) % 7;
  return sum;
}

void update(State& state, const Values& sum) {
  for (std::size_t i = 0; i < width; ++i) state.weights[i] += sum[i];
  ++state.step;
}

/// A call that fails may have written a part of its output, so the state changes only after it.
void train(const auto& mesh, State& state) {
  while (state.step < steps) {
    if (mesh.size() == first_size && mesh.rank() == 1 && state.step == 3) std::raise(SIGKILL);
    Values sum = gradient(state, mesh.rank(), mesh.size());
    sw::all_reduce(mesh, sw::make_view(sum.data(), sw::Shape{width}));
    update(state, sum);
  }
}

/// Some ranks may have finished a step that others have not, so all take the furthest state.
void catch_up(const auto& mesh, State& state) {
  std::vector<int> reached(static_cast<std::size_t>(mesh.size()));
  sw::all_gather<0>(mesh, sw::make_view(&state.step, sw::Shape{1}),
                    sw::make_view(reached.data(), sw::Shape{mesh.size()}));
  const auto furthest = static_cast<int>(std::ranges::max_element(reached) - reached.begin());
  sw::mesh_broadcast(mesh, sw::make_view(&state, sw::Shape{1}), {furthest});
}

/// Another rank may die while the survivors meet, so that too is tried again.
void run_rank(sw::processes::DeviceMesh<sw::DynMesh<1>> mesh, State& state) {
  for (int attempt = 0; attempt < first_size; ++attempt) {
    try {
      if (attempt > 0) {
        const sw::processes::Rendezvous rest = sw::processes::survivors(mesh);
        mesh = sw::processes::make_mesh(rest, sw::Mesh{rest.size}, {}, mesh.options());
        catch_up(mesh, state);
      }
      return train(mesh, state);
    } catch (const sw::PeerError& error) {
      std::cout << error.what() << "\n";
    }
  }
}

int main() {
  State serial;
  while (serial.step < steps) update(serial, gradient(serial, 0, 1));

  // A rank's variables are its own, so each that is right says so through a pipe.
  int verdicts[2];
  if (::pipe(verdicts) != 0) return 1;
  try {
    sw::processes::launch(sw::Mesh{first_size}, [&](const auto& mesh) {
      State state;
      run_rank(mesh, state);
      if (state.weights == serial.weights && ::write(verdicts[1], "+", 1) != 1) std::perror("write");
    });
  } catch (const sw::PeerError& error) {
    std::cout << error.what() << "\n";
  }
  ::close(verdicts[1]);
  char right[first_size];
  const auto count = ::read(verdicts[0], right, first_size);
  std::cout << count << " ranks have the weights of the serial run.\n";
  return count == first_size - 1 ? 0 : 1;
}
