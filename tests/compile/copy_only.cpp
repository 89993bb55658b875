// SPDX-License-Identifier: MIT
// A program whose symbols are searched for reduction code. With -DREDUCE the search must find some.
#include <shardwright/shardwright.hpp>

namespace sw = shardwright;
#if defined(REDUCE)
using From = sw::Sharding<sw::Partial>;
#else
using From = sw::Sharding<sw::Replicate>;
#endif

int main() {
  sw::threads::launch(sw::Mesh{2}, [](auto& mesh) {
    sw::redistribute<sw::Sharding<sw::Shard<0>>>(sw::make_tensor<float, From>(mesh, sw::Shape{4}));
  });
}
