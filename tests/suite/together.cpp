// SPDX-License-Identifier: MIT
// Most typed suites as one program, since each by itself would compile much of the library again. Each has a
// namespace of its own, so all that they include must come first.
#include <barrier>
#include <complex>
#include <limits>
#include <numeric>
#include <random>
#include <set>
#include <shardwright/halo.hpp>
#include <shardwright/reshard.hpp>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/float_types.hpp"
#include "support/moe_reference.hpp"
#include "support/random_layouts.hpp"
#include "support/trial.hpp"
#include "support/typed_move.hpp"
#include "support/value_move.hpp"

// NOLINTBEGIN(bugprone-suspicious-include)
namespace typed {
#include "suite/typed_test.cpp"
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
namespace cache {
#include "suite/cache_test.cpp"
}
namespace errors {
#include "suite/errors_test.cpp"
}
namespace misuse {
#include "suite/misuse_test.cpp"
}
namespace overlap {
#include "suite/overlap_test.cpp"
}
namespace reshard {
#include "suite/reshard_test.cpp"
}
namespace experts {
#include "suite/moe_test.cpp"
}
namespace point_to_point {
#include "suite/point_to_point_test.cpp"
}
namespace conversion {
#include "suite/conversion_test.cpp"
}
namespace paged {
#include "suite/paged_test.cpp"
}
namespace halo {
#include "suite/halo_test.cpp"
}
// NOLINTEND(bugprone-suspicious-include)
