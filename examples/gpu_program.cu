// SPDX-License-Identifier: MIT
// A row-parallel layer's output, on every GPU of the machine (up to 4), with a thread for each: the ranks'
// terms are summed and scattered in a CUDA graph that is replayed every step.
//   nvcc -std=c++20 -O2 -arch=native -Iinclude examples/gpu_program.cu -lnccl
// With WITH_MPI, each rank is a process, on any number of hosts, and MPI only introduces them to NCCL.
//   nvcc -std=c++20 -O2 -arch=native -Iinclude -ccbin mpicxx -DWITH_MPI examples/gpu_program.cu -lnccl
#if defined(WITH_MPI)
#include <mpi.h>
#endif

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

#if defined(WITH_MPI)

/// One rank makes an id and MPI hands it round. Each rank takes the GPU of its place on its host.
ncclComm_t make_communicator(MPI_Comm world, int gpus) {
  int rank = 0;
  int ranks = 0;
  int place = 0;
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &ranks);
  MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &place);
  MPI_Comm_free(&host);
  if (place >= gpus) throw std::runtime_error("this host has more ranks than GPUs");
  check(cudaSetDevice(place));

  ncclUniqueId id;
  ncclComm_t communicator = nullptr;
  if (rank == 0 && ncclGetUniqueId(&id) != ncclSuccess) throw std::runtime_error("NCCL did not start");
  MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, world);
  if (ncclCommInitRank(&communicator, ranks, id, rank) != ncclSuccess)
    throw std::runtime_error("NCCL did not connect");
  return communicator;
}

int main(int argc, char** argv) {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return std::puts("skipped: there is no GPU"), 77;
  MPI_Init(&argc, &argv);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  try {
    ncclComm_t communicator = make_communicator(MPI_COMM_WORLD, gpus);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    if (!run_rank(communicator, ranks, stream)) throw std::runtime_error("the sums are wrong");
    check(cudaStreamDestroy(stream));
    ncclCommDestroy(communicator);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  std::printf("this one of %d ranks has the right sums\n", ranks);
  MPI_Finalize();
}

#else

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

#endif
