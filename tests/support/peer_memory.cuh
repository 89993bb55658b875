// SPDX-License-Identifier: MIT
// For the tests of peer kernels: memory that is the caller's own, and a step that uses every kind of launch.
#pragma once

#include <shardwright/reshard.hpp>

#include "support/checks.hpp"
#include "support/device_data.hpp"
#include "support/gpu_graph.cuh"

namespace testing {

/// Floats from cudaMalloc. Freeing waits for the device, so make it outside a launch if ranks share a GPU.
class OwnFloats : sw::detail::Pinned {
 public:
  float* data = nullptr;

  OwnFloats(int device, std::size_t count) {
    const sw::detail::cuda::OnDevice current(device);
    ok(cudaMalloc(&data, count * sizeof(float)));
  }
  ~OwnFloats() { cudaFree(data); }
};

static __global__ void add_to_all(float* values, int count, float term) {
  for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) values[i] += term;
}

/// Writes the terms, reduces them in place, and writes the sums again, with no wait on the host between. So
/// each edge of the handshake orders two accesses.
template <class Device>
class Step {
 public:
  Step(const Device& mesh, int count)
      : mesh_(mesh),
        values_(filled(mesh, sw::Shape{count}, 0.0F)),
        reduce_(sw::prepare_all_reduce<float, sw::Max>(mesh, sw::Shape{count})) {}

  /// It adds the number of ranks.
  void operator()() {
    add(static_cast<float>(mesh_.rank()));
    reduce_(values_.local(), values_.local());
    add(1);
  }
  bool has_run(int times) const {
    return read(mesh_, values_.local()) == std::vector(static_cast<std::size_t>(values_.local().size()),
                                                       static_cast<float>(times * mesh_.size()));
  }

 private:
  void add(float term) {
    add_to_all<<<1, 64, 0, mesh_.backend().default_stream()>>>(
        values_.local().data(), static_cast<int>(values_.local().size()), term);
  }

  Device mesh_;
  sw::LocalTensor<float, 1, Device> values_;
  sw::Collective<float, 1, Device, sw::Max> reduce_;
};

}  // namespace testing
