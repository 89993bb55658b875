// SPDX-License-Identifier: MIT
// The tests of peer kernels that need the emulator, as one program.
#include <shardwright/nccl.cuh>

#include "backend/cuda/mutants_test.cu"
#include "backend/peer/counts_test.cu"
#include "backend/peer/hybrid_test.cu"
#include "backend/peer/processes_test.cu"
