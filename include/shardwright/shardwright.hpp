// SPDX-License-Identifier: MIT
// Shardwright: moves sharded tensors between the ranks of a device mesh. It needs only the standard library.
#pragma once

#include "shardwright/backend/threads/launch.hpp"
#include "shardwright/core/mdspan.hpp"
#include "shardwright/layout/local.hpp"
#include "shardwright/ops/collectives.hpp"
#include "shardwright/ops/pad.hpp"
#include "shardwright/ops/point_to_point.hpp"
#include "shardwright/ops/redistribute.hpp"
#include "shardwright/ops/row_exchange.hpp"
#include "shardwright/ops/shift.hpp"
#include "shardwright/ops/tensor_meta.hpp"
#include "shardwright/ops/token_split.hpp"
#include "shardwright/plan/cost.hpp"
