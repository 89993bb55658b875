// SPDX-License-Identifier: MIT
// What a router is prepared for, and the sizes that follow from that.
#pragma once

#include <algorithm>
#include <vector>

#include "shardwright/comm/signature.hpp"
#include "shardwright/moe/tasks.hpp"

namespace shardwright::moe {

/// Which slots an expert takes when more choose it than its capacity.
enum class Keep {
  all,       ///< nothing is dropped
  first,     ///< those of the lowest ranks, and then the lowest slots: Paddle's rule
  heaviest,  ///< those with the highest weights, and among equals the first
};

/// The same on every rank, but for `max_rows`.
struct Config {
  int experts = 0;  ///< over all ranks
  int top_k = 1;
  std::int64_t max_tokens = 0;     ///< of one rank in one call
  std::int64_t max_row_bytes = 0;  ///< of the widest row that any call moves
  Keep keep = Keep::all;
  /// The rows that an expert takes from all ranks together; in the fixed form, from each rank.
  std::int64_t capacity = 0;
  /// The fixed-capacity form: no count has to reach the host, so messages, if any, have their largest size.
  bool fixed = false;
  /// Each expert's rows are padded with zeros to a multiple of this.
  int row_multiple = 1;
  /// The most rows that this rank receives, padding included. If 0, the most that can come.
  std::int64_t max_rows = 0;
  /// The rank that has each expert. If empty, ranks have runs of experts that differ by one at most.
  std::vector<int> owners = {};
  /// In place of `owners`: all the ranks that have each expert. Its slots are dealt to those in turn, in the
  /// order of their ranks.
  std::vector<std::vector<int>> holders = {};
  /// For `dispatch_quantized`: so many columns of a row share a scale.
  std::int64_t scale_block = 0;
};

}  // namespace shardwright::moe

namespace shardwright::detail::moe {

using shardwright::moe::Config, shardwright::moe::Keep;

inline constexpr Index most_experts = 1 << 20;

/// An expert on one rank. Replicas are numbered expert by expert.
struct Replica {
  Count expert;
  Count number;
};

/// A checked Config, on one rank of a group.
struct Geometry : Config {
  int me;
  int ranks;
  Index max_slots = 0;
  std::uint64_t digest = 0;  ///< of all that ranks must agree on
  std::vector<int> own_experts;
  std::vector<Replica> by_owner;           ///< rank by rank
  std::vector<Count> owner_start = {0};    ///< where each rank's begin in that, and its end
  std::vector<Count> replica_start = {0};  ///< the number of each expert's first, and of them all

  Geometry(const Config& config, int rank, int size) : Config(config), me(rank), ranks(size) {
    check_range("experts", experts, 1, most_experts);
    check_range("top_k", top_k, 1, SumRows<float>::most_terms);
    check_range("max_tokens", max_tokens, 0, (INT32_MAX - 1) / top_k);
    check_range("max_row_bytes", max_row_bytes, 1, INT32_MAX);
    check_range("capacity", capacity, keep == Keep::all ? 0 : 1, INT64_MAX);
    check_range("row_multiple", row_multiple, 1, 1 << 16);
    check_range("max_rows", max_rows, 0, INT32_MAX);
    check_range("scale_block", scale_block, 0, INT32_MAX);
    if (keep == Keep::all && !fixed && capacity != 0)
      fail<UsageError>({"moe::Config: capacity is ", capacity,
                        ", but Keep::all drops nothing. Say which slots to keep, or leave it 0."});
    max_slots = max_tokens * top_k;
    const Index most_wanted = fixed ? max_slots : max_slots * ranks;
    capacity = capacity == 0 ? most_wanted : lesser(capacity, most_wanted);
    place_experts();
    const Index most = most_rows();
    if (max_rows == 0 && most > INT32_MAX)
      fail<LimitError>({"moe::Config: up to ", most, " rows could come to rank ", me,
                        ", and the limit is 2^31 - 1. Set max_rows."});
    max_rows = max_rows == 0 ? most : lesser(max_rows, most);
    digest = digest_of(description());
  }

  Index experts_of(int rank) const {
    return owner_start[static_cast<std::size_t>(rank) + 1] - owner_start[static_cast<std::size_t>(rank)];
  }
  Index local_experts() const { return experts_of(me); }
  Index most_padding() const { return local_experts() * (row_multiple - 1); }
  /// From one rank.
  Index most_slots_to(int rank) const {
    return lesser(max_slots, saturated_product(experts_of(rank), capacity));
  }

  Signature signature(const char* call) const {
    Signature named(call);
    named.digest = digest;
    return named;
  }

  std::string description() const {
    const char* const policies[] = {"all", "first", "heaviest"};
    std::string out = text({experts, " experts, top-", top_k, ", ", max_tokens, " tokens, rows of ",
                            max_row_bytes, " bytes, keep ", policies[static_cast<int>(keep)],
                            fixed ? ", fixed" : ",", " capacity ", capacity, ", multiple ", row_multiple});
    if (scale_block > 0) out += text({", scale_block ", scale_block});
    for (std::size_t expert = 0; has_stated_owners_ && expert < holders.size(); ++expert)
      for (const int& rank : holders[expert])
        out += text({&rank != holders[expert].data() ? "+" : expert == 0 ? ", owners " : " ", rank});
    return out;
  }

 private:
  static void check_range(const char* name, Index value, Index least, Index most) {
    if (value < least)
      fail<UsageError>({"moe::Config: ", name, " is ", value, ", but must be ", least, " or more."});
    if (value > most)
      fail<LimitError>({"moe::Config: ", name, " is ", value, ", but the limit is ", most, "."});
  }

  void place_experts() {
    std::vector<std::vector<int>> balanced;
    for (int rank = 0; rank < ranks; ++rank)
      balanced.insert(balanced.end(),
                      static_cast<std::size_t>(experts / ranks) + (rank < experts % ranks ? 1U : 0U), {rank});
    const char* const stated = holders.empty() ? "owners" : "holders";
    if (!owners.empty() && !holders.empty())
      fail<UsageError>({"moe::Config: state owners or holders, not both."});
    for (const int owner : owners) holders.push_back({owner});
    if (holders.empty()) holders = balanced;
    has_stated_owners_ = holders != balanced;
    if (std::ssize(holders) != experts)
      fail<UsageError>(
          {"moe::Config: ", stated, " names ", holders.size(), " experts, but there are ", experts, "."});
    std::vector<std::vector<Replica>> by_rank(static_cast<std::size_t>(ranks));
    Replica next{0, 0};
    for (std::vector<int>& each : holders) {
      std::ranges::sort(each);
      if (each.empty() || std::ranges::adjacent_find(each) != each.end())
        fail<UsageError>(
            {"moe::Config: holders must name one rank or more for expert ", next.expert, ", each once."});
      for (const int rank : each) {
        if (rank < 0 || rank >= ranks)
          fail<UsageError>(
              {"moe::Config: ", stated, " names rank ", rank, ", but the mesh has ", ranks, " ranks."});
        by_rank[static_cast<std::size_t>(rank)].push_back(next);
        if (rank == me) own_experts.push_back(next.expert);
        ++next.number;
      }
      replica_start.push_back(next.number);
      ++next.expert;
    }
    for (const std::vector<Replica>& owned : by_rank) {
      by_owner.insert(by_owner.end(), owned.begin(), owned.end());
      owner_start.push_back(static_cast<Count>(by_owner.size()));
    }
  }

  Index most_rows() const {
    const Index each = round_up(fixed ? capacity * ranks : capacity, row_multiple);
    return lesser(saturated_product(local_experts(), each), max_slots * ranks + most_padding());
  }

  bool has_stated_owners_ = false;
};

}  // namespace shardwright::detail::moe
