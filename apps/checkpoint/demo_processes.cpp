// SPDX-License-Identifier: MIT
// The checkpoint demo with a forked process for each rank. Start it through tools/demo --processes.
#include <shardwright/processes.hpp>

#include "demo.hpp"

int main(int argc, char** argv) {
  return checkpoint::run_demo(argc, argv, {1, 2}, [](const checkpoint::Grid& grid, const auto& body) {
    shardwright::processes::launch(grid, body, checkpoint::patient);
  });
}
