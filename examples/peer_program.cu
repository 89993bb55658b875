// SPDX-License-Identifier: MIT
// Four ranks trade the rows of a matrix for its columns by writing into one another's GPU memory. They take
// the machine's GPUs in turn, so one is enough.
//   nvcc -std=c++20 -O2 -arch=native -Iinclude examples/peer_program.cu
//   CUDA_DEVICE_MAX_CONNECTIONS=32 CUDA_MODULE_LOADING=EAGER ./a.out
#include <atomic>
#include <cstdio>
#include <shardwright/peer.cuh>
#include <vector>

namespace sw = shardwright;
using Rows = sw::Sharding<sw::Shard<0>>;
using Columns = sw::Sharding<sw::Shard<1>>;

/// Each element becomes the number of its row.
__global__ void number(sw::View<int, 2> rows, int first) {
  rows(blockIdx.x, threadIdx.x) = first + blockIdx.x;
}

int main() {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return std::puts("skipped: there is no GPU"), 77;
  std::atomic<int> right{0};

  sw::peer::launch(sw::Mesh{4}, {0, 1 % gpus, 2 % gpus, 3 % gpus},
                   [&](auto& mesh) {
                     const sw::Shape<64, 64> shape;
                     auto x = sw::make_tensor<int, Rows>(mesh, shape);
                     auto y = sw::make_tensor<int, Columns>(mesh, shape);
                     auto move = sw::prepare<int, Rows, Columns>(mesh, shape);
                     number<<<16, 64, 0, sw::peer::stream_of(mesh)>>>(x.local(), 16 * mesh.rank());
                     move(x.local(), y.local());  // enqueues one kernel
                     sw::peer::synchronize(mesh);

                     std::vector<int> columns(64 * 16);
                     bool is_right =
                         cudaMemcpy(columns.data(), y.local().data(), columns.size() * sizeof(int),
                                    cudaMemcpyDeviceToHost) == cudaSuccess;
                     for (int i = 0; i < 64 * 16; ++i) is_right = is_right && columns[i] == i / 16;
                     right += is_right ? 1 : 0;
                   },
                   {.heap_bytes = 1 << 20});

  std::printf("%d of 4 ranks have the right columns\n", right.load());
  return right == 4 ? 0 : 1;
}
