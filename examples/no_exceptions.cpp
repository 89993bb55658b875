// SPDX-License-Identifier: MIT
// A program without exceptions, which ends in its own way on an error: no_exceptions [RANKS]
//   g++ -std=c++20 -fno-exceptions -fno-rtti -pthread -Iinclude examples/no_exceptions.cpp
#include <cstdio>
#include <cstdlib>

[[noreturn]] inline void fatal(const char* message) {
  std::fprintf(stderr, "fatal: %s\n", message);
  std::_Exit(3);  // other ranks' threads may be running, so no destructors
}
#define SHARDWRIGHT_ON_ERROR(error) fatal((error).what())

#include <shardwright/shardwright.hpp>

namespace sw = shardwright;

int main(int argc, char** argv) {
  const int ranks = argc > 1 ? std::atoi(argv[1]) : 4;
  sw::threads::launch(sw::Mesh{ranks}, [&](auto& mesh) {
    auto x = sw::make_tensor<int, sw::Sharding<sw::Shard<0>>>(mesh, sw::Shape{ranks});
    x.local()(0) = mesh.rank();
    const auto all = sw::full_tensor(x);
    for (int rank = 0; rank < ranks; ++rank)
      if (all.local()(rank) != rank) fatal("a wrong value arrived");
  });
}
