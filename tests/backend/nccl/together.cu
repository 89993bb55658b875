// SPDX-License-Identifier: MIT
// Most of the GPU tests as one program, so that the library and CUB are compiled once.
#include <shardwright/nccl.cuh>

#include "suite/together.cpp"

namespace sweep {
#include "suite/sweep_test.cpp"
}

#include "api/nccl.cu"
#include "backend/cuda/moe_graph_test.cu"
