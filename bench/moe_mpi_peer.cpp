// SPDX-License-Identifier: MIT
// The MoE round trip that an expert would write in MPI: `mpirun -n 2 moe_mpi_peer WORKLOAD...`. Received rows
// stay in their senders' order; grouping them by expert is not charged to this peer.
#include <array>

#include "moe_workloads.hpp"
#include "mpi_team.hpp"

namespace {

using namespace bench;
using Bits = std::uint16_t;
constexpr long hidden = MoeWorkload::hidden;
constexpr int ranks = 2;
constexpr int per_rank = MoeWorkload::experts / ranks;

template <int Terms>
void weighted_sum(Bits* __restrict to, const Bits* const* from, const float* weights) {
  for (long column = 0; column < hidden; ++column) {
    float sum = 0;
    for (int j = 0; j < Terms; ++j)
      sum += weights[j] * __builtin_bit_cast(float, std::uint32_t{from[j][column]} << 16);
    const auto bits = __builtin_bit_cast(std::uint32_t, sum);
    to[column] = static_cast<Bits>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
}

class Peer {
 public:
  Peer(const MpiTeam& team, const MoeWorkload& work) : team_(team), work_(work) { work.fill(x_, team.rank); }

  std::vector<Variant> variants() {
    const auto is_right = [this] { return std::memcmp(x_.data(), y_.data(), x_.bytes()) == 0; };
    return {{"mpi", "alltoallv", &x_, &y_, [this] { run(false); }, is_right},
            {"mpi", "own_rows_bypass", &x_, &y_, [this] { run(true); }, is_right}};
  }

 private:
  static Bits* bits(const Buffer& buffer) { return reinterpret_cast<Bits*>(buffer.data()); }

  void run(bool bypass) {
    const std::int32_t* ids = ids_.data();
    std::int32_t* turns = turns_.data();
    int counts[MoeWorkload::experts] = {};
    int starts[MoeWorkload::experts];
    int theirs[MoeWorkload::experts];
    for (long slot = 0; slot < work_.slots(); ++slot) turns[slot] = counts[ids[slot]]++;
    MPI_Alltoall(counts, per_rank, MPI_INT, theirs, per_rank, MPI_INT, MPI_COMM_WORLD);
    int sent[ranks] = {};
    int received[ranks] = {};
    for (int expert = 0, next = 0; expert < MoeWorkload::experts; next += counts[expert++]) {
      starts[expert] = next;
      sent[expert / per_rank] += counts[expert] * int{hidden};
      received[expert / per_rank] += theirs[expert] * int{hidden};
    }
    const int sent_at[ranks] = {0, sent[0]};
    const int received_at[ranks] = {0, received[0]};
    const long rows = (received[0] + received[1]) / hidden;
    const int me = team_.rank;
    if (bypass) sent[me] = received[me] = 0;
    const auto row = [&](long slot) {
      const long at = (starts[ids[slot]] + turns[slot]) * hidden;
      return bypass && ids[slot] / per_rank == me ? bits(inbox_) + at - sent_at[me] + received_at[me]
                                                  : bits(sorted_) + at;
    };

    for (long slot = 0; slot < work_.slots(); ++slot)
      std::memcpy(row(slot), bits(x_) + slot / work_.top_k * hidden, 2 * hidden);
    MPI_Alltoallv(bits(sorted_), sent, sent_at, MPI_UINT16_T, bits(inbox_), received, received_at,
                  MPI_UINT16_T, MPI_COMM_WORLD);
    run_experts(team_, inbox_.data(), rows);
    MPI_Alltoallv(bits(inbox_), received, received_at, MPI_UINT16_T, bits(sorted_), sent, sent_at,
                  MPI_UINT16_T, MPI_COMM_WORLD);
    for (long token = 0; token < work_.tokens; ++token) {
      const Bits* terms[8] = {};
      for (int j = 0; j < work_.top_k; ++j) terms[j] = row(token * work_.top_k + j);
      (work_.top_k == 2 ? weighted_sum<2> : weighted_sum<8>)(bits(y_) + token * hidden, terms,
                                                             weights_.data() + token * work_.top_k);
    }
  }

  const MpiTeam& team_;
  const MoeWorkload& work_;
  const std::vector<std::int32_t> ids_ = work_.ids(team_.rank);
  const std::vector<float> weights_ = work_.weights();
  std::vector<std::int32_t> turns_ = ids_;
  Buffer x_{MoeWorkload::floats(work_.tokens)};
  Buffer y_{MoeWorkload::floats(work_.tokens)};
  Buffer sorted_{MoeWorkload::floats(work_.slots())};
  Buffer inbox_{MoeWorkload::floats(ranks * work_.slots())};
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MpiTeam team;
  for (int i = 1; i < argc; ++i) {
    const MoeWorkload work(argv[i]);
    team.require(ranks, work.name);
    Peer peer(team, work);
    if (work.kind != "route") measure(team, work.name, peer.variants());
  }
  MPI_Finalize();
}
