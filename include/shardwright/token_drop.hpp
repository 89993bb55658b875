// SPDX-License-Identifier: MIT
// Random layer-wise token dropping, with everything in shardwright.hpp. For GPUs, include nccl.cuh too.
//
// No call here is collective: a mesh only says whose memory it is. None allocates or needs a workspace.
#pragma once

#include "shardwright/kernels/host/token_drop/mask.hpp"
#include "shardwright/kernels/host/token_drop/move.hpp"
#include "shardwright/kernels/host/token_drop/sample.hpp"
#include "shardwright/kernels/host/token_drop/sort.hpp"
#include "shardwright/ops/token_drop/layer.hpp"
#include "shardwright/ops/token_drop/sample.hpp"
#include "shardwright/ops/token_drop/schedule.hpp"
#include "shardwright/ops/token_drop/sort.hpp"
#include "shardwright/shardwright.hpp"

#if defined(__CUDACC__)
#include "shardwright/kernels/cuda/token_drop/mask.cuh"
#include "shardwright/kernels/cuda/token_drop/move.cuh"
#include "shardwright/kernels/cuda/token_drop/sample.cuh"
#include "shardwright/kernels/cuda/token_drop/sort.cuh"
#endif
