// SPDX-License-Identifier: MIT
// Shardwright on threads, beside memcpy: `threads_bench WORKLOAD...`.
#include "limits.hpp"
#include "shardings.hpp"
#include "thread_team.hpp"

namespace {

using namespace bench;

/// Each rank copies as many bytes as its output has, by itself.
class Memcpy {
 public:
  explicit Memcpy(long count) : from_(count), to_(count) { std::fill_n(from_.data(), count, 1.0F); }

  void add_to(std::vector<Variant>& variants) const {
    const auto is_right = [this] { return std::memcmp(to_.data(), from_.data(), to_.bytes()) == 0; };
    variants.push_back({"memcpy", "libc", &from_, &to_,
                        [this] { std::memcpy(to_.data(), from_.data(), to_.bytes()); }, is_right});
    variants.push_back({"memcpy", "streaming", &from_, &to_,
                        [this] { streaming_copy(to_.data(), from_.data(), to_.bytes()); }, is_right});
  }

 private:
  Buffer from_;
  Buffer to_;
};

/// The same for sums: each rank adds two arrays as long as its output.
class Add {
 public:
  explicit Add(long count) : terms_(2 * count), to_(count), count_(count) {
    std::fill_n(terms_.data(), 2 * count, 1.0F);
  }

  Variant variant() const {
    return {"add",
            "streaming",
            &terms_,
            &to_,
            [this] { streaming_add(to_.data(), terms_.data(), terms_.data() + count_, to_.bytes()); },
            [this] { return std::count(to_.data(), to_.data() + count_, 2.0F) == count_; }};
  }

 private:
  Buffer terms_;
  Buffer to_;
  long count_;
};

template <class MeshType, class Body>
void on_team(const MeshType& grid, const Body& body) {
  Meeting meeting;
  sw::threads::launch(grid, [&](const auto& mesh) {
    ThreadTeam team(meeting, mesh.rank(), mesh.size());
    body(mesh, team);
  });
}

template <class From, class To>
void redistribute(const Workload& work) {
  on_team(grid_for<From>(), [&](const auto& mesh, ThreadTeam& team) {
    const Matrix shape{work.rows, work.columns};
    const Matrix held = sw::local_shape<From>(mesh.grid(), shape, mesh.rank());
    const Matrix wanted = sw::local_shape<To>(mesh.grid(), shape, mesh.rank());
    const Buffer in(held.size());
    const Buffer out(wanted.size());
    work.fill(in.data(), mesh.rank());
    const auto input = sw::make_view(in.data(), held);
    const auto output = work.transposed ? sw::make_view(out.data(), wanted, {1, wanted.extent(0)})
                                        : sw::make_view(out.data(), wanted);
    auto call = sw::prepare<float, From, To>(mesh, shape);
    std::vector<Variant> variants{{"threads", "prepared", &in, &out, [&] { call(input, output); },
                                   [&] { return work.is_right(out.data(), mesh.rank()); }}};
    const Memcpy limit(wanted.size());
    limit.add_to(variants);
    const bool sums = work.pair.starts_with("P");
    const Add sum_limit(sums ? wanted.size() : 0);
    if (sums) variants.push_back(sum_limit.variant());
    measure(team, work.name, variants);
  });
}

/// A prepared move between buffers of its own, checked through the tensors' global indices.
template <class From, class To, class Device>
class CheckedMove {
 public:
  CheckedMove(const Device& mesh, const Matrix& shape, From, To)
      : in_(sw::local_shape<From>(mesh.grid(), shape, mesh.rank()).size()),
        out_(sw::local_shape<To>(mesh.grid(), shape, mesh.rank()).size()),
        x_(sw::from_local<From>(
            mesh, shape, sw::make_view(in_.data(), sw::local_shape<From>(mesh.grid(), shape, mesh.rank())))),
        y_(sw::from_local<To>(
            mesh, shape, sw::make_view(out_.data(), sw::local_shape<To>(mesh.grid(), shape, mesh.rank())))),
        call_(sw::prepare<float, From, To>(mesh, shape)) {
    each(x_, [](float& value, float expected) { value = expected; });
  }

  Variant as(const char* contender) {
    return {contender,
            "prepared",
            &in_,
            &out_,
            [this] { call_(x_.local(), y_.local()); },
            [this] {
              bool right = true;
              each(y_, [&](float value, float expected) { right = right && value == expected; });
              return right;
            }};
  }

 private:
  static void each(auto& tensor, const auto& visit) {
    const auto local = tensor.local();
    std::vector<long> columns;
    columns.reserve(static_cast<std::size_t>(local.extent(1)));
    for (long j = 0; j < local.extent(1); ++j) columns.push_back(tensor.global_index(1, j));
    for (long i = 0; i < local.extent(0); ++i)
      for (long j = 0, first = tensor.global_index(0, i) * tensor.shape().extent(1); j < local.extent(1); ++j)
        visit(local(i, j), value_at(first + columns[static_cast<std::size_t>(j)]));
  }

  Buffer in_;
  Buffer out_;
  sw::Tensor<float, From, Matrix, Device> x_;
  sw::Tensor<float, To, Matrix, Device> y_;
  sw::Redistribution<float, From, To, Matrix, Device> call_;
};

/// The cut takes the place of the plain one on the source, or on the target if the source is S0 and the
/// target S1.
template <class Cut>
void cut(const Workload& work) {
  on_team(sw::Mesh{2}, [&](const auto& mesh, ThreadTeam& team) {
    const auto compare = [&](auto from, auto to, auto plain_from, auto plain_to) {
      CheckedMove with_cut(mesh, Matrix{work.rows, work.columns}, Sharding{from}, Sharding{to});
      CheckedMove plain(mesh, Matrix{work.rows, work.columns}, Sharding{plain_from}, Sharding{plain_to});
      measure(team, work.name, {with_cut.as("threads"), plain.as("plain")});
    };
    if (work.pair == "S0-R") compare(Shard<0, Cut>{}, R{}, S0{}, R{});
    if (work.pair == "S1-R") compare(Shard<1, Cut>{}, R{}, S1{}, R{});
    if (work.pair == "S1-S0") compare(Shard<1, Cut>{}, S0{}, S1{}, S0{});
    if (work.pair == "S0-S1") compare(S0{}, Shard<1, Cut>{}, S0{}, S1{});
  });
}

/// Pads 4093 rows or columns to 4096.
template <int Dim>
void pad(const std::string& name) {
  on_team(sw::Mesh{1}, [&](const auto& mesh, ThreadTeam& team) {
    const Matrix padded{4096, 4096};
    const Matrix shape{Dim == 0 ? 4093 : 4096, Dim == 0 ? 4096 : 4093};
    const Buffer in(shape.size());
    const Buffer out(padded.size());
    for (long i = 0; i < shape.size(); ++i) in.data()[i] = value_at(i);
    const auto input = sw::make_view(in.data(), shape);
    const auto output = sw::make_view(out.data(), padded);
    const auto is_right = [&] {
      for (long i = 0; i < 4096; ++i)
        for (long j = 0; j < 4096; ++j)
          if (output(i, j) != (i < shape.extent(0) && j < shape.extent(1) ? input(i, j) : 0)) return false;
      return true;
    };
    std::vector<Variant> variants{
        {"threads", "pad_tensor", &in, &out, [&] { sw::pad_tensor<Dim>(mesh, input, output); }, is_right}};
    const Memcpy limit(padded.size());
    limit.add_to(variants);
    measure(team, name, variants);
  });
}

/// One rank's schedule on 4,096 ranks. Its traffic must be `expected` elements.
template <class From, class To, class MeshType>
void plan(const std::string& name, const MeshType& grid, long expected) {
  std::vector<double> seconds;
  for (const int rank : {0, 1, 777, 2048, 4095}) {
    const double start = now();
    const long received = sw::make_plan<From, To>(grid, Matrix{8192, 8192}).elements_received(rank);
    seconds.push_back(now() - start);
    if (received > expected || (rank == 777 && received != expected))
      throw std::logic_error("wrong plan: " + name + ": " + std::to_string(received));
  }
  report(name, "threads", "Direct", seconds);
}

void run(const std::string& name) {
  constexpr long part = 8192L * 8192 / 4096;
  if (name == "pad/1/dim0/64MiB") return pad<0>(name);
  if (name == "pad/1/dim1/64MiB") return pad<1>(name);
  if (name == "plan/4096/S0-S1") return plan<Sharding<S0>, Sharding<S1>>(name, sw::Mesh{4096}, part - 4);
  if (name == "plan/4096/S0-R") return plan<Sharding<S0>, Sharding<R>>(name, sw::Mesh{4096}, 4095 * part);
  if (name == "plan/4096/P-R") return plan<Sharding<P>, Sharding<R>>(name, sw::Mesh{4096}, 2 * 4095L * part);
  if (name == "plan/64x64/PS0-RR")
    return plan<Sharding<P, S0>, Sharding<R, R>>(name, sw::Mesh{64, 64}, (63 + 4095) * part);
  if (name == "plan/16x16x16/S0S1R-S1RS0")
    return plan<Sharding<S0, S1, R>, Sharding<S1, R, S0>>(name, sw::Mesh{16, 16, 16}, 16 * part);

  const Workload work(name);
  using Kv = sw::Segment<512, sw::Units<128>>;
  if (work.tag == "fused") return cut<sw::Segments<sw::Segment<3072, sw::Units<128>>, Kv, Kv>>(work);
  if (work.tag == "units") return cut<sw::Units<128>>(work);
  if (work.tag == "cyclic64") return cut<sw::BlockCyclic<64>>(work);
  with_shardings(work, [&]<class From, class To>(From, To) { redistribute<From, To>(work); });
}

}  // namespace

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) run(argv[i]);
}
