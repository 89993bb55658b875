// SPDX-License-Identifier: MIT
// One of the typed suites, or the conformance runner, compiled for the GPU.
#include <shardwright/nccl.cuh>

#include SHARDWRIGHT_SUITE
