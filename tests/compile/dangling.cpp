// SPDX-License-Identifier: MIT
// Views of temporary tensors, for flags_test.py. It is compiled and never run.
#include <shardwright/shardwright.hpp>

namespace sw = shardwright;
using Rows = sw::Sharding<sw::Shard<0>>;
using Device = sw::threads::DeviceMesh<sw::Mesh<2>>;
using Tensor = sw::Tensor<float, Rows, sw::Shape<4>, Device>;

void use(sw::View<const float, 1> view);
const Tensor constant_tensor();

// NOLINTBEGIN(clang-diagnostic-dangling, clang-diagnostic-unused-variable)
void views(const Device& mesh, const Tensor& x) {
  const auto moved = sw::redistribute<Rows>(x).local();                     // dangles
  const auto constant = constant_tensor().local();                          // dangles
  const auto plain = sw::LocalTensor<float, 1, Device>(mesh, {4}).local();  // dangles
  const auto& shape = constant_tensor().shape();                            // dangles
  const auto kept = x.local();
  use(sw::full_tensor(x).local());
}
// NOLINTEND(clang-diagnostic-dangling, clang-diagnostic-unused-variable)
