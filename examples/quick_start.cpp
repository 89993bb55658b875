// SPDX-License-Identifier: MIT
// Four ranks hold the rows of a matrix, and want its columns.
#include <iostream>
#include <shardwright/shardwright.hpp>

namespace sw = shardwright;
using Rows = sw::Sharding<sw::Shard<0>>;
using Columns = sw::Sharding<sw::Shard<1>>;

int main() {
  sw::threads::launch(sw::Mesh{4}, [](auto& mesh) {
    auto x = sw::make_tensor<float, Rows>(mesh, sw::Shape{8, 8});
    x.local()(0, 0) = static_cast<float>(mesh.rank());
    auto y = sw::redistribute<Columns>(x);
    if (mesh.rank() == 0) std::cout << y.local()(6, 0) << "\n";  // 3
  });
}
