// SPDX-License-Identifier: MIT
// Shardwright: `ours threads`, or `mpirun -n 2 ours mpi|processes`. The forms are
//   prepared      call(in, out), planned off the clock
//   oneshot       all_reduce(mesh, in, out) and its like, into the caller's output
//   redistribute  `y = redistribute<To>(x)`, the README's first form; it frees the last result and allocates
//   the next
#include "processes.hpp"

#include <optional>
#include <shardwright/mpi.hpp>
#include <shardwright/processes.hpp>

namespace {

namespace sw = shardwright;
using namespace calls;
using sw::make_view;
using sw::Shape;
using Rows = sw::Sharding<sw::Shard<0>>;
using Columns = sw::Sharding<sw::Shard<1>>;
using Terms = sw::Sharding<sw::Partial>;
using Whole = sw::Replicated<1>;

template <class Device>
struct Contender {
  const Device& mesh;
  Team& team;
  std::string name;
  void* private_in = allocate(buffer_bytes());
  void* private_out = allocate(buffer_bytes());
  const Work* work = nullptr;
  const char* memory = "";

  /// Calls `body(in, out)` with the library's tensors, and with the caller's buffers.
  template <class T, class From, class To>
  void on_each_memory(const auto& shape, const auto& body) {
    {
      auto x = sw::make_tensor<T, From>(mesh, shape);
      auto y = sw::make_tensor<T, To>(mesh, shape);
      memory = "own";
      body(x.local().data(), work->in_place ? x.local().data() : y.local().data());
    }
    memory = "private";
    body(static_cast<T*>(private_in), static_cast<T*>(work->in_place ? private_in : private_out));
  }

  void time(const char* form, auto in, auto out, auto&& call) {
    measure(team, *work, {name, "ours", form, memory, in.data(), [&]() -> const void* {
                            call(in, out);
                            return out.data();
                          }});
  }

  void time_allocating(void* in, const auto& make) {
    std::optional<decltype(make())> y;
    measure(team, *work, {name, "ours", "redistribute", memory, in, [&]() -> const void* {
                            y.reset();
                            return y.emplace(make()).local().data();
                          }});
  }

  template <class From, class To>
  void time_redistribute(const auto& shape, auto in) {
    const auto x = sw::from_local<From>(mesh, shape, in);
    time_allocating(in.data(), [&] { return sw::redistribute<To>(x); });
  }

  template <class T>
  void all_reduce() {
    const Shape shape{work->n};
    auto call = sw::prepare_all_reduce<T>(mesh, shape);
    on_each_memory<T, Terms, Whole>(shape, [&](T* from, T* to) {
      const auto in = make_view(from, shape), out = make_view(to, shape);
      time("prepared", in, out, call);
      time("oneshot", in, out, [&](auto a, auto b) { sw::all_reduce(mesh, a, b); });
      if constexpr (std::is_same_v<T, float>)
        if (!work->in_place) time_redistribute<Terms, Whole>(shape, in);
    });
  }

  void all_gather() {
    const Shape shape{work->n};
    auto call = sw::prepare_all_gather<float, 0>(mesh, shape);
    on_each_memory<float, Rows, Whole>(shape, [&](float* from, float* to) {
      const auto in = make_view(from, Shape{work->n / 2}), out = make_view(to, shape);
      time("prepared", in, out, call);
      time("oneshot", in, out, [&](auto a, auto b) { sw::all_gather<0>(mesh, a, b); });
      time_redistribute<Rows, Whole>(shape, in);
    });
  }

  void reduce_scatter() {
    const Shape shape{work->n};
    auto call = sw::prepare_reduce_scatter<float, 0>(mesh, shape);
    on_each_memory<float, Terms, Rows>(shape, [&](float* from, float* to) {
      const auto in = make_view(from, shape), out = make_view(to, Shape{work->n / 2});
      time("prepared", in, out, call);
      time("oneshot", in, out, [&](auto a, auto b) { sw::reduce_scatter<0>(mesh, a, b); });
      time_redistribute<Terms, Rows>(shape, in);
    });
  }

  void all_to_all() {
    const Shape shape{2L, work->n};
    auto call = sw::prepare_all_to_all<float>(mesh, Shape{2 * work->n});
    on_each_memory<float, Rows, Columns>(shape, [&](float* from, float* to) {
      const auto in = make_view(from, Shape{work->n}), out = make_view(to, Shape{work->n});
      time("prepared", in, out, call);
      time("oneshot", in, out, [&](auto a, auto b) { sw::all_to_all(mesh, a, b); });
      time_redistribute<Rows, Columns>(shape, make_view(from, Shape{1L, work->n}));
    });
  }

  void broadcast() {
    const Shape shape{work->n};
    auto call = sw::prepare_mesh_broadcast<float>(mesh, shape);
    on_each_memory<float, Whole, Whole>(shape, [&](float* data, float*) {
      const auto tensor = make_view(data, shape);
      time("prepared", tensor, tensor, call);
      time("oneshot", tensor, tensor, [&](auto a, auto) { sw::mesh_broadcast(mesh, a); });
    });
  }

  template <int ToDim>
  void relayout() {
    using From = sw::Sharding<sw::Shard<1, sw::BlockCyclic<from_block>>>;
    using To = sw::Sharding<sw::Shard<ToDim, sw::BlockCyclic<to_block>>>;
    const Shape shape{work->n, work->n};
    auto call = sw::prepare<double, From, To>(mesh, shape);
    on_each_memory<double, From, To>(shape, [&](double* from, double* to) {
      const auto in = make_view(from, sw::local_shape<From>(mesh.grid(), shape, mesh.rank()));
      time("prepared", in, make_view(to, sw::local_shape<To>(mesh.grid(), shape, mesh.rank())), call);
      time_redistribute<From, To>(shape, in);
    });
  }

  template <class T>
  void transpose() {
    const long n = work->n;
    const Shape shape{n, n};
    auto call = sw::prepare<T, Rows, Columns>(mesh, shape);
    on_each_memory<T, Rows, Rows>(shape, [&](T* from, T* to) {
      const auto in = make_view(from, Shape{n / 2, n}), out = make_view(to, Shape{n / 2, n}).permute({1, 0});
      time("prepared", in, out, call);
      time("oneshot", in, out, [&](auto a, auto b) { sw::shard_dim_alltoall<0, 1>(mesh, a, b); });
      time_redistribute<Columns, Rows>(shape, in.permute({1, 0}));
    });
  }

  void run() {
    for (const Work& next : workloads()) {
      work = &next;
      switch (next.op) {
        case Op::all_reduce: next.type == Type::f32 ? all_reduce<float>() : all_reduce<sw::BFloat16>(); break;
        case Op::all_gather: all_gather(); break;
        case Op::reduce_scatter: reduce_scatter(); break;
        case Op::all_to_all: all_to_all(); break;
        case Op::broadcast: broadcast(); break;
        case Op::reblock: relayout<1>(); break;
        case Op::regrid: relayout<0>(); break;
        case Op::transpose: next.type == Type::f32 ? transpose<float>() : transpose<double>(); break;
      }
    }
  }
};

template <class Device>
void run(const Device& mesh, Team& team) {
  Contender<Device>{mesh, team, setting("BENCH_NAME", "ours")}.run();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1 && std::string(argv[1]) == "threads") {
    static Meeting meeting;
    sw::threads::launch(sw::Mesh{2}, [](const auto& mesh) {
      Team team(&meeting, mesh.rank());
      run(mesh, team);
    });
    return 0;
  }
  MPI_Init(&argc, &argv);
  {
    Team team = mpi_team();
    const auto all_gather = [](std::span<const std::byte> own, std::span<std::byte> all) {
      const auto bytes = static_cast<int>(own.size());
      MPI_Allgather(own.data(), bytes, MPI_BYTE, all.data(), bytes, MPI_BYTE, MPI_COMM_WORLD);
    };
    if (argc > 1 && std::string(argv[1]) == "processes") {
      run(sw::processes::make_mesh(team.rank, all_gather, sw::Mesh{2}), team);
    } else {
      run(sw::mpi::make_mesh(MPI_COMM_WORLD, sw::Mesh{2}), team);
    }
  }
  MPI_Finalize();
}
