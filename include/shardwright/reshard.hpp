// SPDX-License-Identifier: MIT
// Moving whole models between meshes, on every back end. Layouts are values, as a config gives them.
#pragma once

#include "shardwright/layout/parse.hpp"
#include "shardwright/ops/reshard/prepare.hpp"
#include "shardwright/shardwright.hpp"
