// SPDX-License-Identifier: MIT
// Built with `--default-stream per-thread`.
#include <cuda_runtime_api.h>
#include <doctest/doctest.h>

#include <thread>

namespace {
__global__ void store_one(int* target) { *target = 1; }
}  // namespace

TEST_CASE("with per-thread default streams, a null stream is the thread's own") {
  int* pinned = nullptr;
  REQUIRE(cudaMallocHost(&pinned, sizeof(int)) == cudaSuccess);
  *pinned = 0;
  store_one<<<1, 1>>>(pinned);
  std::thread([] { CHECK(cudaStreamSynchronize(nullptr) == cudaSuccess); }).join();
  CHECK(*pinned == 0);
  CHECK(cudaStreamSynchronize(cudaStreamPerThread) == cudaSuccess);
  CHECK(*pinned == 1);
  CHECK(cudaFreeHost(pinned) == cudaSuccess);
}
