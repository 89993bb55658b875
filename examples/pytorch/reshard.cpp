// SPDX-License-Identifier: MIT
// A shared library that reshards a framework's tensors where they lie. It includes no header of the framework
// or of Python: compare.py loads it, and tensors pass both ways as DLPack.
#include <cstdio>
#include <shardwright/dlpack.hpp>

namespace sw = shardwright;
using sw::Partial, sw::Replicate, sw::Shard, sw::Sharding;

extern "C" {

/// A matrix on a 2x2 mesh.
struct Call {
  std::int64_t rows;
  std::int64_t columns;
  const DLManagedTensorVersioned* in[4];  ///< each rank's part, borrowed
  DLManagedTensorVersioned* out[4];       ///< the new parts, which become the caller's
  char error[512];
};
}

namespace {

template <class T, class From, class To>
bool reshard(Call& call) try {
  const sw::Shape shape{call.rows, call.columns};
  sw::DLPackPtr<> parts[4];
  sw::threads::launch(sw::Mesh{2, 2}, [&](auto& mesh) {
    const auto view = sw::from_dlpack<const T, 2>(*call.in[mesh.rank()], sw::dlpack_device(mesh));
    const auto x = sw::from_local<From>(mesh, shape, view);
    parts[mesh.rank()] = sw::to_dlpack(sw::redistribute<To>(x));
  });
  for (int rank = 0; rank < 4; ++rank) call.out[rank] = parts[rank].release();
  return true;
} catch (const std::exception& error) {
  std::snprintf(call.error, sizeof(call.error), "%s", error.what());
  return false;
}

}  // namespace

extern "C" bool swap_axes(Call* call) {
  return reshard<sw::BFloat16, Sharding<Shard<0>, Shard<1>>, Sharding<Shard<1>, Shard<0>>>(*call);
}

extern "C" bool sum_and_gather(Call* call) {
  return reshard<float, Sharding<Partial, Shard<1>>, Sharding<Shard<0>, Replicate>>(*call);
}
