// SPDX-License-Identifier: MIT
// Getting test data into and out of a back end's memory, which the host may not be able to touch.
#pragma once

#include <vector>

#include SHARDWRIGHT_HARNESS

namespace testing {

namespace sw = shardwright;

template <class MeshType>
using Device = sw::DeviceMesh<harness::Backend, MeshType>;
using Line = Device<sw::DynMesh<1>>;

/// @pre `view` is row-major.
template <class Mesh, class T, int Dims>
void write(const Mesh& mesh, sw::View<T, Dims> view, const std::vector<T>& values) {
  if (static_cast<std::int64_t>(values.size()) != view.size())
    throw std::logic_error("test data of the wrong size");
  if (!values.empty())
    mesh.backend().upload(reinterpret_cast<std::byte*>(view.data()),
                          reinterpret_cast<const std::byte*>(values.data()),
                          view.size() * std::int64_t{sizeof(T)});
}

/// @pre `view` is row-major.
template <class Mesh, class T, int Dims>
std::vector<std::remove_const_t<T>> read(const Mesh& mesh, sw::View<T, Dims> view) {
  std::vector<std::remove_const_t<T>> values(static_cast<std::size_t>(view.size()));
  if (!values.empty())
    mesh.backend().download(reinterpret_cast<std::byte*>(values.data()),
                            reinterpret_cast<const std::byte*>(view.data()),
                            view.size() * std::int64_t{sizeof(T)});
  return values;
}

/// Peer kernels find a disagreement or a missing rank on the device, so it is raised only after a wait.
template <class Mesh>
void wait_for_peer_kernels([[maybe_unused]] const Mesh& mesh) {
  if constexpr (Mesh::Backend::has_peer_kernels) {
    if (mesh.backend().uses_peer_kernels())
      mesh.backend().synchronize(mesh.backend().default_stream(), mesh.options().timeout);
  }
}

template <class Mesh, class T, std::int64_t... E>
auto holding(const Mesh& mesh, const sw::Shape<E...>& shape, const std::vector<T>& values) {
  sw::LocalTensor<T, sizeof...(E), Mesh> tensor(mesh, shape, false);
  write(mesh, tensor.local(), values);
  return tensor;
}

template <class T, class Mesh, std::int64_t... E>
auto filled(const Mesh& mesh, const sw::Shape<E...>& shape, T value) {
  return holding(mesh, shape, std::vector<T>(static_cast<std::size_t>(shape.size()), value));
}

template <class T>
std::vector<T> counting(std::int64_t count, std::int64_t first = 0) {
  std::vector<T> values;
  for (std::int64_t i = 0; i < count; ++i) values.push_back(static_cast<T>(first + i));
  return values;
}

}  // namespace testing
