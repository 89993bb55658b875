// SPDX-License-Identifier: MIT
// Misuses that must not compile. With no CASE defined this file builds; each case names the words of its one
// error.
#include <complex>
#include <shardwright/shardwright.hpp>
#if !defined(CASE) || (CASE >= 17 && CASE <= 19)
#include <shardwright/moe.hpp>
#include <shardwright/reshard.hpp>
#endif
#if !defined(CASE) || CASE == 15 || CASE == 16
#include <shardwright/token_drop.hpp>
#endif

namespace sw = shardwright;
using namespace shardwright;
using Rows = Sharding<Shard<0>>;

void misuse(const sw::threads::DeviceMesh<sw::Mesh<2>>& mesh) {
  const sw::Shape shape{4, 4};
  auto x = sw::make_tensor<float, Rows>(mesh, shape);
#if CASE == 1  // names a dimension that the tensor does not have
  sw::redistribute<Sharding<Shard<2>>>(x);
#elif CASE == 2   // exactly one placement for each axis
  sw::prepare<float, Sharding<Shard<0>, Replicate>, Rows>(mesh, shape);
#elif CASE == 3   // do not commute
  Sharding<Partial, PartialOf<sw::Max>> mixed;
#elif CASE == 4   // cannot be reduced
  sw::prepare<std::complex<float>, Sharding<PartialOf<sw::Max>>, Rows>(mesh, shape);
#elif CASE == 5   // cannot be reduced
  sw::prepare_all_reduce<bool>(mesh, shape);
#elif CASE == 6   // trivially copyable
  sw::make_tensor<std::string, Rows>(mesh, shape);
#elif CASE == 7   // Pass it as an argument too
  sw::make_tensor<float, Sharding<Shard<0, sw::Units<sw::dyn>>>>(mesh, shape);
#elif CASE == 8   // Wrap even a single placement
  sw::redistribute<Shard<1>>(x);
#elif CASE == 9   // name one or more of the mesh's axes
  mesh.submesh<1>();
#elif CASE == 10  // no such dimension
  sw::all_gather<2>(mesh, x.local(), x.local());
#elif CASE == 11  // names each axis once
  Sharding<Shard<0>, Shard<0>, sw::CutOrder<1, 1>> ordered;
#elif CASE == 12  // at most 2^20 ranks
  sw::Mesh<2048, 1024> large;
#elif CASE == 13  // at most 8 dimensions
  sw::Shape<1, 1, 1, 1, 1, 1, 1, 1, 1> deep;
#elif CASE == 14  // from 1 to 8 axes
  sw::Mesh<1, 1, 1, 1, 1, 1, 1, 1, 1> deep;
#elif CASE == 15  // std::int32_t or std::int64_t
  sw::token_sort(mesh, 4, sw::View<unsigned, 2>());
#elif CASE == 16  // their type must be a number
  sw::gather_kept_tokens_backward(mesh, sw::View<bool, 3>(), sw::View<int, 2>(), sw::View<bool, 3>());
#elif CASE == 17  // signed integers of 32 or 64 bits
  sw::moe::prepare_router(mesh, {}).route(sw::View<unsigned, 2>());
#elif CASE == 18  // only dispatch takes any type
  sw::moe::prepare_router(mesh, {}).dispatch_backward({}, sw::View<int, 2>());
#elif CASE == 19  // Reduce<T> or Reduce<T, Op>
  sw::prepare_reshard<float>(mesh, {});
#elif CASE == 20  // Pass tensor.local()
  sw::prepare<float, Rows, Rows>(mesh, shape)(x, x);
#endif
  sw::redistribute<Sharding<Shard<1>>>(x);
}
