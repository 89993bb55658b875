// SPDX-License-Identifier: MIT
// The peer that an expert would write in MPI: `mpirun -n RANKS mpi_peer WORKLOAD...`.
// Buffers, datatypes and counts are prepared off the clock, and the best of several variants counts.
#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

#include "mpi_team.hpp"
#include "workloads.hpp"

namespace {

using namespace bench;

void copy_box(float* to, long to_stride, const float* from, long from_stride, const Box& box) {
  const auto row_bytes = static_cast<std::size_t>(box.columns()) * sizeof(float);
  const long rows = box.rows();
  if (to_stride == box.columns() && from_stride == box.columns()) {
    std::memcpy(to, from, row_bytes * static_cast<std::size_t>(rows));
  } else if (row_bytes == 16) {  // an expert inlines the narrow row
    for (long row = 0; row < rows; ++row) std::memcpy(to + row * to_stride, from + row * from_stride, 16);
  } else {
    for (long row = 0; row < rows; ++row)
      std::memcpy(to + row * to_stride, from + row * from_stride, row_bytes);
  }
}

/// In tiles through a buffer, four by four in registers. @pre The box's sides are multiples of `Side`.
template <long Side>
void transpose_box(float* to, long to_stride, const float* from, long from_stride, const Box& box) {
  alignas(64) float tile[Side][Side];
  for (long top = 0; top < box.rows(); top += Side) {
    for (long left = 0; left < box.columns(); left += Side) {
      const float* corner = from + top * from_stride + left;
#if defined(__SSE2__)
      for (long i = 0; i < Side; i += 4) {
        for (long j = 0; j < Side; j += 4) {
          __m128 rows[4];
          for (long k = 0; k < 4; ++k) rows[k] = _mm_loadu_ps(corner + (i + k) * from_stride + j);
          _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
          for (long k = 0; k < 4; ++k) _mm_store_ps(&tile[j + k][i], rows[k]);
        }
      }
#else
      for (long i = 0; i < Side; ++i)
        for (long j = 0; j < Side; ++j) tile[j][i] = corner[i * from_stride + j];
#endif
      for (long j = 0; j < Side; ++j)
        std::memcpy(to + (left + j) * to_stride + top, tile[j], sizeof(tile[j]));
    }
  }
}

/// A part of one rank's output: the sum of `box` over `sources`.
struct Piece {
  Box box;
  std::vector<int> sources;
};

std::vector<Piece> pieces_of(const Workload& work, int rank) {
  std::vector<Piece> pieces;
  for (int first = 0; first < work.ranks(); ++first) {
    Piece piece{work.box(work.from, first) & work.box(work.to, rank), {}};
    if ((first & work.mask("P")) != 0 || ((first ^ rank) & work.mask("R")) != 0 || piece.box.size() == 0)
      continue;
    for (int source = 0; source < work.ranks(); ++source)
      if ((source & ~work.mask("P")) == first) piece.sources.push_back(source);
    pieces.push_back(piece);
  }
  return pieces;
}

/// One direction of a rank's traffic. Full-width boxes travel unpacked, and the rank's own never goes through
/// MPI.
struct Direction {
  static constexpr int most_ranks = 4;

  Box box[most_ranks];
  bool packed = false;
  int total = 0;
  int count[most_ranks] = {};
  int offset[most_ranks] = {};
  int one_or_none[most_ranks] = {};
  MPI_Datatype type[most_ranks] = {MPI_FLOAT, MPI_FLOAT, MPI_FLOAT, MPI_FLOAT};

  void lay_out(const Box& whole, const MpiTeam& team, bool always_packed) {
    packed = always_packed;
    for (const Box& part : box) packed = packed || (part.size() > 0 && part.columns() != whole.columns());
    for (int peer = 0; peer < team.size; ++peer) {
      const Box& part = box[peer];
      if (part.size() == 0) continue;
      const int sizes[] = {static_cast<int>(whole.rows()), static_cast<int>(whole.columns())};
      const int extents[] = {static_cast<int>(part.rows()), static_cast<int>(part.columns())};
      const int starts[] = {static_cast<int>(part.top - whole.top), static_cast<int>(part.left - whole.left)};
      MPI_Type_create_subarray(2, sizes, extents, starts, MPI_ORDER_C, MPI_FLOAT, &type[peer]);
      MPI_Type_commit(&type[peer]);
      one_or_none[peer] = 1;
      if (peer == team.rank) continue;
      count[peer] = static_cast<int>(part.size());
      offset[peer] = packed ? total : static_cast<int>(whole.offset(part));
      total += count[peer];
    }
  }

  ~Direction() {
    for (int peer = 0; peer < most_ranks; ++peer)
      if (one_or_none[peer] != 0) MPI_Type_free(&type[peer]);
  }
};

class Peer {
 public:
  Peer(const MpiTeam& team, const Workload& work) : team_(team), work_(work) {
    for (int rank = 0; rank < team.size; ++rank) {
      for (const Piece& piece : pieces_of(work, rank)) {
        for (const int source : piece.sources) {
          if (source == me_) send_.box[rank] = piece.box;
          if (rank == me_) receive_.box[source] = piece.box;
        }
      }
      input_sizes_[rank] = static_cast<int>(work.box(work.from, rank).size());
      output_sizes_[rank] = static_cast<int>(work.box(work.to, rank).size());
      input_starts_[rank] = rank == 0 ? 0 : input_starts_[rank - 1] + input_sizes_[rank - 1];
    }
    send_.lay_out(held_, team, false);
    receive_.lay_out(wanted_, team, partial_ || work.transposed);
    outgoing_ = send_.packed ? packed_.data() : in_.data();
    incoming_ = receive_.packed ? staged_.data() : out_.data();
    work.fill(in_.data(), me_);
  }

  std::vector<Variant> variants() {
    std::vector<Variant> all;
    const auto add = [&](const std::string& name, std::function<void()> run) {
      all.push_back(
          {"mpi", name, &in_, &out_, std::move(run), [this] { return work_.is_right(out_.data(), me_); }});
    };
    for (const long side : work_.transposed ? std::vector<long>{32, 64, 128} : std::vector<long>{0}) {
      add("alltoallv" + (side == 0 ? "" : std::to_string(side)), [this, side] { all_to_all_v(side); });
      add("isend" + (side == 0 ? "" : std::to_string(side)), [this, side] { point_to_point(side); });
    }
    if (!partial_ && !work_.transposed) {
      add("alltoallw", [this] {
        const int zeros[Direction::most_ranks] = {};
        MPI_Alltoallw(in_.data(), send_.one_or_none, zeros, send_.type, out_.data(), receive_.one_or_none,
                      zeros, receive_.type, MPI_COMM_WORLD);
      });
    }
    if (work_.pair == "S0-R") {
      add("allgatherv", [this] {
        MPI_Allgatherv(in_.data(), input_sizes_[me_], MPI_FLOAT, out_.data(), input_sizes_, input_starts_,
                       MPI_FLOAT, MPI_COMM_WORLD);
      });
    }
    if (work_.pair == "P-R")
      add("allreduce", [this] {
        MPI_Allreduce(in_.data(), out_.data(), output_sizes_[me_], MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      });
    if (work_.pair == "P-S0" || work_.pair == "P-S1") add("reduce_scatter", [this] { reduce_scatter(); });
    return all;
  }

 private:
  void pack(int peer, int offset) {
    const Box& box = send_.box[peer];
    copy_box(outgoing_ + offset, box.columns(), in_.data() + held_.offset(box), held_.columns(), box);
  }
  void pack_for(int peer) {
    if (send_.packed && send_.count[peer] > 0) pack(peer, send_.offset[peer]);
  }

  const float* source_of(int rank, const Box& box) const {
    return rank == me_ ? in_.data() + held_.offset(box) : incoming_ + receive_.offset[rank];
  }
  long stride_of(int rank, const Box& box) const { return rank == me_ ? held_.columns() : box.columns(); }

  /// `tile_side` is 0 unless the output is transposed.
  void place(int source, const Box& box, long tile_side) {
    if (tile_side == 0)
      return copy_box(out_.data() + wanted_.offset(box), wanted_.columns(), source_of(source, box),
                      stride_of(source, box), box);
    const auto transpose = tile_side == 32   ? transpose_box<32>
                           : tile_side == 64 ? transpose_box<64>
                                             : transpose_box<128>;
    transpose(out_.data() + (box.left - wanted_.left) * wanted_.rows() + box.top - wanted_.top,
              wanted_.rows(), source_of(source, box), stride_of(source, box), box);
  }

  void copy_own(long tile_side) {
    if (!partial_ && receive_.box[me_].size() > 0) place(me_, receive_.box[me_], tile_side);
  }

  /// Fused with the sum, for Partial.
  void unpack(long tile_side) {
    if (!receive_.packed) return;
    for (const auto& [box, sources] : pieces_) {
      const int a = sources.front();
      const int b = sources.back();
      if (!partial_ && a != me_) place(a, box, tile_side);
      for (long row = 0, columns = box.columns(); partial_ && row < box.rows(); ++row) {
        const float* x = source_of(a, box) + row * stride_of(a, box);
        const float* y = source_of(b, box) + row * stride_of(b, box);
        float* __restrict sum = out_.data() + wanted_.offset(box) + row * wanted_.columns();
        for (long column = 0; column < columns; ++column) sum[column] = x[column] + y[column];
      }
    }
  }

  void all_to_all_v(long tile_side) {
    for (int peer = 0; peer < team_.size; ++peer) pack_for(peer);
    MPI_Alltoallv(outgoing_, send_.count, send_.offset, MPI_FLOAT, incoming_, receive_.count, receive_.offset,
                  MPI_FLOAT, MPI_COMM_WORLD);
    copy_own(tile_side);
    unpack(tile_side);
  }

  void point_to_point(long tile_side) {
    MPI_Request requests[2 * Direction::most_ranks];
    int started = 0;
    for (int peer = 0; peer < team_.size; ++peer)
      if (receive_.count[peer] > 0)
        MPI_Irecv(incoming_ + receive_.offset[peer], receive_.count[peer], MPI_FLOAT, peer, 0, MPI_COMM_WORLD,
                  &requests[started++]);
    for (int peer = 0; peer < team_.size; ++peer) {
      if (send_.count[peer] == 0) continue;
      pack_for(peer);
      MPI_Isend(outgoing_ + send_.offset[peer], send_.count[peer], MPI_FLOAT, peer, 0, MPI_COMM_WORLD,
                &requests[started++]);
    }
    copy_own(tile_side);
    MPI_Waitall(started, requests, MPI_STATUSES_IGNORE);
    unpack(tile_side);
  }

  void reduce_scatter() {
    for (int peer = 0, offset = 0; send_.packed && peer < team_.size; offset += output_sizes_[peer++])
      pack(peer, offset);
    MPI_Reduce_scatter(outgoing_, out_.data(), output_sizes_, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }

  const MpiTeam& team_;
  const Workload& work_;
  const int me_ = team_.rank;
  const bool partial_ = work_.mask("P") != 0;
  const Box held_ = work_.box(work_.from, me_);
  const Box wanted_ = work_.box(work_.to, me_);
  const std::vector<Piece> pieces_ = pieces_of(work_, me_);
  Buffer in_{held_.size()};
  Buffer out_{wanted_.size()};
  Buffer packed_{held_.size() * team_.size / 2};
  Buffer staged_{wanted_.size() * team_.size / 2};
  float* outgoing_ = nullptr;
  float* incoming_ = nullptr;
  Direction send_;
  Direction receive_;
  int input_sizes_[Direction::most_ranks] = {};
  int input_starts_[Direction::most_ranks] = {};
  int output_sizes_[Direction::most_ranks] = {};
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MpiTeam team;
  for (int i = 1; i < argc; ++i) {
    const Workload work(argv[i]);
    team.require(work.ranks(), work.name);
    Peer peer(team, work);
    measure(team, work.name, peer.variants());
  }
  MPI_Finalize();
}
