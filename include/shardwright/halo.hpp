// SPDX-License-Identifier: MIT
// Ghost layers for stencil codes, on every back end, with everything in shardwright.hpp.
#pragma once

#include "shardwright/ops/halo.hpp"
#include "shardwright/shardwright.hpp"
