// SPDX-License-Identifier: MIT
// Mixture-of-experts routing, on every back end: the router, and Paddle's pieces. Under nvcc it needs CUB.
#pragma once

#include "shardwright/kernels/host/convert.hpp"
#include "shardwright/moe/global_exchange.hpp"
#include "shardwright/moe/host/slots.hpp"
#include "shardwright/moe/host/weigh_rows.hpp"
#include "shardwright/moe/router.hpp"
#include "shardwright/shardwright.hpp"

#if defined(__CUDACC__)
#include "shardwright/kernels/cuda/conversions.cuh"
#include "shardwright/moe/cuda/heaviest.cuh"
#include "shardwright/moe/cuda/weigh_rows.cuh"
#endif
