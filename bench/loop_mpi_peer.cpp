// SPDX-License-Identifier: MIT
// Sends, and halos by subarray types, written by hand on MPI: `mpirun -n 2 loop_mpi_peer WORKLOAD...`.
#include "loop_workloads.hpp"
#include "mpi_team.hpp"

namespace {

using namespace bench;

void round_trip(MpiTeam& team, const std::string& name) {
  const RoundTrip work(name, team.rank);
  const Buffer in(work.count);
  const Buffer out(work.count);
  const auto count = static_cast<int>(work.count);
  const int peer = 1 - team.rank;
  MPI_Request kept[2];
  MPI_Send_init(in.data(), count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, &kept[0]);
  MPI_Recv_init(out.data(), count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, &kept[1]);
  const auto persistent = [](MPI_Request& request) {
    return [&request] {
      MPI_Start(&request);
      MPI_Wait(&request, MPI_STATUS_IGNORE);  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker): it was started
    };
  };
  measure(team, name,
          {work.variant(
               "mpi", "blocking", in, out,
               [&] { MPI_Send(in.data(), count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD); },
               [&] { MPI_Recv(out.data(), count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }),
           work.variant("mpi", "persistent", in, out, persistent(kept[0]), persistent(kept[1]))},
          SharedBall(team).word);
  for (MPI_Request& request : kept) MPI_Request_free(&request);
}

void halo(MpiTeam& team, const std::string& name) {
  const Stencil work(name, team.rank);
  const Buffer array(work.count());
  const Buffer none(0);
  const int peer = 1 - team.rank;
  const long length = work.local[static_cast<std::size_t>(work.cut)];
  // The first and the last layer, and the ghosts that each goes to.
  const long layers[] = {1, length, length + 1, 0};
  MPI_Datatype faces[4];
  MPI_Request kept[4];
  for (int face = 0; face < 4; ++face) {
    int sizes[3];
    int parts[3];
    int starts[3];
    for (std::size_t dim = 0; dim < 3; ++dim) {
      const bool is_cut = static_cast<int>(dim) == work.cut;
      sizes[dim] = static_cast<int>(work.padded[dim]);
      parts[dim] = static_cast<int>(is_cut ? 1 : work.local[dim]);
      starts[dim] = static_cast<int>(is_cut ? layers[face] : work.widths[dim]);
    }
    MPI_Type_create_subarray(3, sizes, parts, starts, MPI_ORDER_C, MPI_FLOAT, &faces[face]);
    MPI_Type_commit(&faces[face]);
    face < 2 ? MPI_Send_init(array.data(), 1, faces[face], peer, face, MPI_COMM_WORLD, &kept[3 - face])
             : MPI_Recv_init(array.data(), 1, faces[face], peer, face - 2, MPI_COMM_WORLD, &kept[3 - face]);
  }
  const auto together = [&] {
    MPI_Startall(4, kept);
    MPI_Waitall(4, kept,
                MPI_STATUSES_IGNORE);  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker): they were started
  };
  const auto in_turn = [&] {
    for (int face = 0; face < 2; ++face)
      MPI_Sendrecv(array.data(), 1, faces[face], peer, face, array.data(), 1, faces[face + 2], peer, face,
                   MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  };
  measure(team, name,
          {work.variant("mpi", "persistent", array, none, together),
           work.variant("mpi", "sendrecv", array, none, in_turn)},
          SharedBall(team).word);
  for (MPI_Request& request : kept) MPI_Request_free(&request);
  for (MPI_Datatype& face : faces) MPI_Type_free(&face);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MpiTeam team;
  for (const std::string& name : std::vector<std::string>(argv + 1, argv + argc)) {
    team.require(2, name);
    name.starts_with("send/") ? round_trip(team, name) : halo(team, name);
  }
  MPI_Finalize();
}
