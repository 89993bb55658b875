// SPDX-License-Identifier: MIT
// The documented names of <shardwright/dlpack.hpp>. Those of mdspan need one, so interop/mdspan_test.cpp has
// them.
#include <shardwright/dlpack.hpp>
#include <shardwright/shardwright.hpp>

namespace api {

struct Pair {
  float lanes[2];
};

}  // namespace api

template <>
inline constexpr DLDataType shardwright::dlpack_type<api::Pair> = {kDLFloat, 32, 2};

namespace api {

namespace sw = shardwright;
using Line = sw::threads::DeviceMesh<sw::DynMesh<1>>;

template <class... T>
void use(const T&...) {}

static_assert(sw::dlpack_type<sw::BFloat16>.bits == 16);

void exchange(const Line& mesh, sw::View<float, 2> view, const DLTensor& plain) {
  const DLDevice device = sw::dlpack_device(mesh);
  sw::DLPackPtr<DLManagedTensor> managed = sw::to_dlpack<DLManagedTensor>(view, device, std::vector<float>());
  use(sw::from_dlpack<Pair, 1>(plain), sw::from_dlpack<const float, 2>(*managed, device),
      sw::to_dlpack(view)->dl_tensor,
      sw::to_dlpack(sw::make_tensor<float, sw::Replicated<1>>(mesh, sw::Shape{4})), managed.release());
}

}  // namespace api
