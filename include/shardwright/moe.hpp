// SPDX-License-Identifier: MIT
// Mixture-of-experts routing, on every back end: the router, and Paddle's pieces. Under nvcc it needs CUB.
#pragma once

#include "shardwright/kernels/host/placed_rows.hpp"
#include "shardwright/kernels/host/slots.hpp"
#include "shardwright/ops/moe/global_exchange.hpp"
#include "shardwright/ops/moe/router.hpp"
#include "shardwright/shardwright.hpp"

#if defined(__CUDACC__)
#include "shardwright/kernels/cuda/placed_rows.cuh"
#include "shardwright/kernels/cuda/slots.cuh"
#endif
