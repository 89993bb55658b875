// SPDX-License-Identifier: MIT
// Moving whole models between meshes, on every back end. Layouts are values, as a config gives them.
#pragma once

#include "shardwright/kernels/host/convert.hpp"
#include "shardwright/layout/parse.hpp"
#include "shardwright/ops/reshard/prepare.hpp"
#include "shardwright/shardwright.hpp"

#if defined(__CUDACC__)
#include "shardwright/kernels/cuda/conversions.cuh"
#endif
