// SPDX-License-Identifier: MIT
// A row-parallel layer's output, on every GPU of the machine (up to 4), with a thread for each: the ranks'
// terms are summed and scattered in a CUDA graph that is replayed every step.
//   nvcc -std=c++20 -O2 -arch=native -Iinclude examples/gpu_program.cu -lnccl
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <shardwright/nccl.cuh>
#include <thread>
#include <vector>

namespace sw = shardwright;
using Terms = sw::Sharding<sw::Partial>;
using Rows = sw::Sharding<sw::Shard<0>>;

/// Stands for the layer.
__global__ void compute(sw::View<__nv_bfloat16, 2> terms) {
  terms(blockIdx.x, threadIdx.x) += __nv_bfloat16(1);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

bool run_rank(ncclComm_t communicator, int ranks, cudaStream_t stream) {
  const auto mesh = sw::nccl::make_mesh(communicator, sw::Mesh{ranks}, {.stream = stream});
  const sw::Shape<10, 64> shape;
  auto terms = sw::make_tensor<__nv_bfloat16, Terms>(mesh, shape);
  auto rows = sw::make_tensor<__nv_bfloat16, Rows>(mesh, shape);
  auto reduce = sw::prepare<__nv_bfloat16, Terms, Rows>(mesh, shape);
  const auto step = [&] {
    compute<<<10, 64, 0, stream>>>(terms.local());
    reduce(terms.local(), rows.local());  // only enqueues
  };

  step();  // NCCL connects on first use, which cannot be captured
  sw::nccl::synchronize(mesh);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  step();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph));
  for (int i = 0; i < 4; ++i) check(cudaGraphLaunch(replay, stream));
  sw::nccl::synchronize(mesh);  // by a deadline, unlike cudaStreamSynchronize
  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));

  std::vector<__nv_bfloat16> result(rows.local().size());
  check(cudaMemcpy(result.data(), rows.local().data(), result.size() * sizeof(result[0]),
                   cudaMemcpyDeviceToHost));
  return std::ranges::all_of(result, [&](float value) { return value == 5.0F * ranks; });
}

int main() {
  int ranks = 0;
  if (cudaGetDeviceCount(&ranks) != cudaSuccess || ranks == 0)
    return std::puts("skipped: there is no GPU"), 77;
  ranks = std::min(ranks, 4);
  std::vector<ncclComm_t> communicators(ranks);
  if (ncclCommInitAll(communicators.data(), ranks, nullptr) != ncclSuccess)
    return std::puts("NCCL did not start"), 1;

  std::atomic<int> right{0};
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      cudaStream_t stream = nullptr;
      try {
        check(cudaSetDevice(rank));
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        right += run_rank(communicators[rank], ranks, stream) ? 1 : 0;
        check(cudaStreamDestroy(stream));
      } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
      }
      ncclCommDestroy(communicators[rank]);
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("%d of %d ranks have the right sums\n", right.load(), ranks);
  return right == ranks ? 0 : 1;
}
