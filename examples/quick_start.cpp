// SPDX-License-Identifier: MIT
// Four ranks hold the rows of a matrix, and want its columns.
#include <iostream>
#include <shardwright/shardwright.hpp>

namespace sw = shardwright;
using Rows = sw::Sharding<sw::Shard<0>>;
using Columns = sw::Sharding<sw::Shard<1>>;

int main() {
  sw::threads::launch(sw::Mesh{4}, [](auto& mesh) {
    auto x = sw::make_tensor<float, Rows>(mesh, sw::Shape{8, 8});  // 2 x 8 on each rank
    auto y = sw::redistribute<Columns>(x);                         // 8 x 2
    if (mesh.rank() == 0) std::cout << y.local().extent(0) << " x " << y.local().extent(1) << "\n";
  });
}
