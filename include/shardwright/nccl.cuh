// SPDX-License-Identifier: MIT
// Shardwright on GPUs: everything in shardwright.hpp, on device memory, over NCCL. Compile with nvcc, and
// include this header before any use of CUDA's 16-bit and 8-bit floats as elements.
#pragma once

#include "shardwright/backend/nccl/backend.cuh"
#include "shardwright/peer.cuh"

namespace shardwright::nccl {

template <class MeshType>
using DeviceMesh = shardwright::DeviceMesh<detail::nccl::Backend, MeshType>;

/// The mesh whose ranks are those of `communicator`, each on that communicator's device. Collective.
///
/// It splits communicators of its own from the caller's, one for the mesh and one for each axis. The
/// caller's is not used again, and stays the caller's to destroy.
template <std::int64_t... E>
DeviceMesh<Mesh<E...>> make_mesh(ncclComm_t communicator, const Mesh<E...>& grid, const Config& config = {},
                                 const Options& options = {}) {
  return detail::nccl::with_axes(
      DeviceMesh<Mesh<E...>>(detail::nccl::Backend(communicator, config, options), grid, options));
}

/// Waits for `stream` as cudaStreamSynchronize does, but by the mesh's deadline, and watching NCCL for
/// errors. Use it after launching a graph too.
template <class MeshType>
void synchronize(const DeviceMesh<MeshType>& mesh, cudaStream_t stream) {
  mesh.backend().synchronize(stream, mesh.options().timeout);
}
template <class MeshType>
void synchronize(const DeviceMesh<MeshType>& mesh) {
  synchronize(mesh, mesh.backend().default_stream());
}

/// A row-major view of the start of a thrust::device_vector.
/// @throws ShapeError if the vector is too short.
template <class Vector, std::int64_t... E>
  requires requires(Vector& vector) { vector.data().get(); }
auto make_view(Vector& vector, const Shape<E...>& shape) {
  if (static_cast<std::int64_t>(vector.size()) < shape.size())
    detail::fail<ShapeError>({"make_view: shape ", detail::dims_of(shape), " needs ", shape.size(),
                              " elements, but the vector has ", vector.size(), "."});
  return shardwright::make_view(vector.data().get(), shape);
}

}  // namespace shardwright::nccl
