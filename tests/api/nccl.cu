// SPDX-License-Identifier: MIT
// The documented names of <shardwright/nccl.cuh>, but for make_view, which needs Thrust and is in
// gpu_test.cu. The GPU suites include this file, so that nvcc need not run once more.
#include <shardwright/nccl.cuh>

namespace api {

namespace sw = shardwright;

inline void nccl_meshes(ncclComm_t communicator, cudaStream_t stream, sw::View<float, 1> view) {
  const sw::nccl::DeviceMesh<sw::DynMesh<1>> mesh = sw::nccl::make_mesh(communicator, sw::Mesh{2});
  const sw::nccl::Config config{.stream = stream,
                                .ordered_reductions = true,
                                .checked = true,
                                .communicators = NCCL_CONFIG_INITIALIZER,
                                .peer_bytes = 1 << 20};
  sw::nccl::synchronize(sw::nccl::make_mesh(communicator, sw::Mesh{2}, config, sw::Options{}), stream);
  sw::prepare_all_reduce<float>(mesh, view.shape())(view, view, {.stream = stream});
  sw::nccl::synchronize(mesh);
}

}  // namespace api
