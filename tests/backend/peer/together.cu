// SPDX-License-Identifier: MIT
// The typed suites on the peer back end, and its own tests, as one program.
#include <shardwright/peer.cuh>

#include <functional>
#include <shardwright/token_drop.hpp>

#include "suite/together.cpp"
#include "support/reference_draw.hpp"

namespace sweep {
#include "suite/sweep_test.cpp"
}
namespace token_drop {
#include "suite/token_drop_test.cpp"
}

#include "api/peer.cu"
#include "backend/cuda/moe_graph_test.cu"
#include "backend/cuda/streams_test.cu"
#include "backend/peer/peer_test.cu"
