// SPDX-License-Identifier: MIT
// Random layer-wise token dropping, with everything in shardwright.hpp. For GPUs, include nccl.cuh too.
//
// No call here is collective: a mesh only says whose memory it is. None needs a workspace.
#pragma once

#include "shardwright/shardwright.hpp"
#include "shardwright/token_drop/host/mask.hpp"
#include "shardwright/token_drop/host/move.hpp"
#include "shardwright/token_drop/host/sample.hpp"
#include "shardwright/token_drop/host/sort.hpp"
#include "shardwright/token_drop/move.hpp"
#include "shardwright/token_drop/sample.hpp"
#include "shardwright/token_drop/schedule.hpp"

#if defined(__CUDACC__)
#include "shardwright/token_drop/cuda/mask.cuh"
#include "shardwright/token_drop/cuda/move.cuh"
#include "shardwright/token_drop/cuda/sample.cuh"
#include "shardwright/token_drop/cuda/sort.cuh"
#endif
