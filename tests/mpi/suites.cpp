// SPDX-License-Identifier: MIT
// The typed suites in one program, so that the library is compiled once for each MPI and started once for
// each mode. Each has a namespace of its own, so all that they include must come first.
#include <complex>
#include <limits>
#include <random>
#include <set>
#include <shardwright/reshard.hpp>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/moe_reference.hpp"
#include "support/random_layouts.hpp"
#include "support/typed_move.hpp"
#include "support/value_move.hpp"

namespace typed {
#include "suite/typed_test.cpp"
}
namespace sweep {
#include "suite/sweep_test.cpp"
}
namespace cuts {
#include "suite/cuts_test.cpp"
}
namespace reduction {
#include "suite/reduction_test.cpp"
}
namespace running {
#include "suite/running_test.cpp"
}
namespace backward {
#include "suite/backward_test.cpp"
}
namespace collectives {
#include "suite/collectives_test.cpp"
}
namespace errors {
#include "suite/errors_test.cpp"
}
namespace reshard {
#include "suite/reshard_test.cpp"
}
namespace experts {
#include "suite/moe_test.cpp"
}
