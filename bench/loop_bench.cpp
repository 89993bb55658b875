// SPDX-License-Identifier: MIT
// Sends, halos, paged and converting moves, and overlap: `loop_bench --threads WORKLOAD...` on threads, and
// `mpirun -n RANKS loop_bench WORKLOAD...` on MPI, with the library's tensors and with the caller's memory.
#include <deque>
#include <numeric>
#include <random>
#include <shardwright/halo.hpp>
#include <shardwright/mpi.hpp>
#include <shardwright/reshard.hpp>

#include "loop_workloads.hpp"
#include "mpi_team.hpp"
#include "thread_team.hpp"

namespace {

namespace sw = shardwright;
using namespace bench;
using sw::DynElement, sw::DynView, sw::parse_layout, sw::Shape;

/// One contender on one mesh. All but `shared` have the caller's own memory.
template <class Device, class Team>
class Contender {
 public:
  Contender(const Device& mesh, Team& team, std::atomic<unsigned>* ball, std::string name)
      : mesh_(mesh), team_(team), ball_(ball), name_(std::move(name)) {}

  void run(const std::string& work) {
    if (work.starts_with("send/")) return round_trip(work);
    if (work.starts_with("halo/")) return halo(work);
    // These are measured against ourselves, so their names say for whom.
    if (work.find("." + name_ + "/") == std::string::npos) return;
    work.starts_with("paged/") ? paged(work) : convert(work);
  }

 private:
  void compare(const std::string& work, const std::vector<Variant>& variants) {
    measure(team_, work, variants, ball_);
  }

  const Buffer& buffer(long bytes) {
    const long count = (bytes + 3) / 4;
    if (name_ != "shared") return buffers_.emplace_back(count);
    return buffers_.emplace_back(tensors_.emplace_back(mesh_, Shape{count}).local().data(), count);
  }

  void round_trip(const std::string& name) {
    const RoundTrip work(name, mesh_.rank());
    const Shape shape{work.count};
    const Buffer& in = buffer(4 * work.count);
    const Buffer& out = buffer(4 * work.count);
    auto send = sw::prepare_send<float>(mesh_, shape, 1 - mesh_.rank());
    auto recv = sw::prepare_recv<float>(mesh_, shape, 1 - mesh_.rank());
    compare(name, {work.variant(
                      name_, "prepared", in, out, [&] { send(sw::make_view(in.data(), shape)); },
                      [&] { recv(sw::make_view(out.data(), shape)); })});
  }

  void halo(const std::string& name) {
    const Stencil work(name, mesh_.rank());
    const Shape shape{work.shape[0], work.shape[1], work.shape[2]};
    const sw::Halo<3> ghosts{work.widths, work.widths, {work.cut == 0, work.cut == 1, work.cut == 2}};
    auto call = work.cut == 0   ? sw::prepare_halo<float, sw::Sharding<sw::Shard<0>>>(mesh_, shape, ghosts)
                : work.cut == 1 ? sw::prepare_halo<float, sw::Sharding<sw::Shard<1>>>(mesh_, shape, ghosts)
                                : sw::prepare_halo<float, sw::Sharding<sw::Shard<2>>>(mesh_, shape, ghosts);
    const Buffer& array = buffer(4 * work.count());
    const auto view = sw::make_view(array.data(), call.padded_shape());
    compare(name, {work.variant(name_, "prepared", array, buffer(0), [&] { call(view); })});
  }

  /// `paged/2/KIND.CONTENDER/tTOKENS`: a request's keys and values of 8 layers, with 8 heads of 256 bytes. In
  /// `swap` the ranks exchange 4 heads each, and in `split` rank 0 has all and gives half to each. Both sides
  /// are paged, in blocks of 16 tokens that take half of a pool, and every call has other tables.
  void paged(const std::string& name) {
    const long tokens = std::stol(name.substr(name.rfind("/t") + 2));
    const std::vector<long> shape{16, tokens, 8, 64};
    const sw::DynLayout layouts[] = {
        name.find("swap") != std::string::npos ? parse_layout({2}, "S2", {1, 0}) : parse_layout({1}, "R"),
        parse_layout({2}, "S2")};
    sw::ReshardList list;
    list.add("cache", shape, DynElement::of<float>(), layouts[0], layouts[1]);
    std::mt19937 random(static_cast<unsigned>(mesh_.rank()));
    std::vector<std::int32_t> tables[2];
    std::vector<std::int32_t> other_tables[2];
    sw::View<float, 5> pools[2];
    const Buffer* memory[2];
    DynView dense[2];
    DynView through_table[2];
    for (const int side : {0, 1}) {
      const long heads = layouts[side].local_shape(shape, mesh_.rank())[2];
      memory[side] = &buffer(2 * tokens * 16 * heads * 256);
      pools[side] = sw::make_view(memory[side]->data(), Shape{16, 2 * tokens / 16, 16, heads, 64});
      for (auto* table : {&tables[side], &other_tables[side]}) {
        table->resize(static_cast<std::size_t>(pools[side].extent(1)));
        std::iota(table->begin(), table->end(), 0);
        std::ranges::shuffle(*table, random);
      }
      dense[side] = sw::make_view(memory[side]->data(), Shape{16, 2 * tokens, heads, 64}).slice(1, 0, tokens);
      through_table[side] = DynView::paged(pools[side], 1, tables[side]);
    }
    // Visits each element with its number in the whole tensor.
    const auto for_elements = [&](int side, bool is_paged, const auto& visit) {
      const long heads = pools[side].extent(3);
      const long first = heads == 0 ? 0 : layouts[side].local_runs(shape, mesh_.rank(), 2)[0].global.start;
      for (long row = 0; row < 16 * tokens; ++row) {
        const long token = row % tokens;
        const long block = is_paged ? tables[side][static_cast<std::size_t>(token / 16)] : token / 16;
        for (long i = 0; i < heads * 64; ++i)
          visit(pools[side](row / tokens, block, token % 16, i / 64, i % 64),
                numbered((row * 8 + first) * 64 + i));
      }
    };
    sw::Reshard<Device> calls[] = {{mesh_, list}, {mesh_, list}};
    const auto variant = [&](bool is_paged) {
      const auto move = [&, is_paged] {
        const DynView* const views = is_paged ? through_table : dense;
        calls[is_paged ? 1 : 0]({views[0]}, {views[1]});
      };
      const auto run = [&, move] {
        for (const int side : {0, 1}) std::ranges::swap_ranges(tables[side], other_tables[side]);
        move();
      };
      return Variant{is_paged ? "reshard" : "plain", "", memory[0], memory[1], run, [&, is_paged, move] {
                       for_elements(0, is_paged, [](float& value, float number) { value = number; });
                       move();
                       bool right = true;
                       for_elements(1, is_paged,
                                    [&](float value, float number) { right = right && value == number; });
                       return right;
                     }};
    };
    compare(name, {variant(true), variant(false)});
  }

  /// An all-gather, or a reduce-scatter if it `sums`, of `count` small whole numbers.
  template <class From, class To>
  Variant moving(const char* contender, long count, bool sums) {
    sw::ReshardList list;
    list.add("x", {count}, DynElement::of<From>(), parse_layout({2}, sums ? "P" : "S0"),
             parse_layout({2}, sums ? "S0" : "R"), DynElement::of<To>());
    auto& call = moves_.emplace_back(mesh_, list);
    const long held = sums ? count : count / 2;
    const long wanted = sums ? count / 2 : count;
    const Buffer& in = buffer(held * long{sizeof(From)});
    const Buffer& out = buffer(wanted * long{sizeof(To)});
    const auto from = sw::make_view(reinterpret_cast<From*>(in.data()), Shape{held});
    const auto to = sw::make_view(reinterpret_cast<To*>(out.data()), Shape{wanted});
    const long first = mesh_.rank() * count / 2;
    for (long i = 0; i < held; ++i) from(i) = From(static_cast<float>((i + (sums ? 0 : first)) % 7));
    return {contender,
            "",
            &in,
            &out,
            [&call, from, to] { call({from}, {to}); },
            [=] {
              for (long i = 0; i < wanted; ++i)
                if (static_cast<float>(to(i)) != static_cast<float>(sums ? (i + first) % 7 * 2 : i % 7))
                  return false;
              return true;
            }};
  }

  /// `convert/2/FROM-TO.CONTENDER/SIZE`, with the size of the whole tensor in the wider type.
  void convert(const std::string& name) {
    const auto try_kind = [&]<class From, class To>(const char* kind, From, To) {
      if (name.find(kind) == std::string::npos) return;
      using Wider = std::conditional_t<(sizeof(From) > sizeof(To)), From, To>;
      const long count = bytes_in(name) / long{sizeof(Wider)};
      const bool sums = name.find("/sum") != std::string::npos;
      compare(name, {moving<From, To>("reshard", count, sums), moving<Wider, Wider>("plain", count, sums)});
    };
    try_kind("f32-bf16", 0.0F, sw::BFloat16());
    try_kind("bf16-f32", sw::BFloat16(), 0.0F);
    try_kind("f16-bf16", sw::Half(), sw::BFloat16());
    try_kind("f32-e4m3", 0.0F, sw::Float8E4M3());
  }

  const Device& mesh_;
  Team& team_;
  std::atomic<unsigned>* ball_;
  std::string name_;
  std::deque<sw::LocalTensor<float, 1, Device>> tensors_;
  std::deque<Buffer> buffers_;
  std::deque<sw::Reshard<Device, sw::Reduce<float>, sw::Reduce<sw::BFloat16>>> moves_;
};

/// Work for one core that touches no memory.
void compute(long steps) {
  volatile double value = 1;
  for (long step = 0; step < steps; ++step) value = value * 0.999 + 1;
}

/// `overlap/2/S0-R/SIZE`: an all-gather between two hosts, alone as `plain`, and started beside as long a
/// computation as `reshard`. `compute` is that alone. It has the first rank of each host, and the others
/// sleep.
void overlap(const std::string& name) {
  const MpiTeam everyone;
  everyone.require(4, name);
  MPI_Comm pair = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, everyone.rank % 2, everyone.rank, &pair);
  if (everyone.rank % 2 == 0) {
    MpiTeam team(pair);
    const auto mesh = sw::mpi::make_mesh(pair, sw::Mesh{2}, {}, {.background_progress = true});
    const long count = bytes_in(name) / 4;
    const Buffer in(count / 2);
    const Buffer out(count);
    for (long i = 0; i < count / 2; ++i) in.data()[i] = numbered(i + team.rank * count / 2);
    const auto from = sw::make_view(in.data(), Shape{count / 2});
    const auto to = sw::make_view(out.data(), Shape{count});
    auto gather = sw::prepare_all_gather<float, 0>(mesh, Shape{count});
    const auto is_right = [&] {
      for (long i = 0; i < count; ++i)
        if (to(i) != numbered(i)) return false;
      return true;
    };
    long steps = 10'000'000;
    const Variant moving{"plain", "", &in, &out, [&] { gather(from, to); }, is_right};
    const Variant computing{"compute", "", &in, &out, [&] { compute(steps); }, [] { return true; }};
    const auto both = [&] {
      auto request = gather.start(from, to);
      compute(steps);
      request.wait();
    };
    for (int turn = 0; turn < 3; ++turn)
      steps = static_cast<long>(static_cast<double>(steps) * time_once(team, moving) /
                                time_once(team, computing));
    measure(team, name, {moving, computing, {"reshard", "", &in, &out, both, is_right}});
  }
  MPI_Request over = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &over);
  for (int done = 0; done == 0; std::this_thread::sleep_for(std::chrono::milliseconds(50)))
    MPI_Test(&over, &done, MPI_STATUS_IGNORE);
  MPI_Comm_free(&pair);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::string> names(argv + 1, argv + argc);
  if (std::erase(names, "--threads") > 0) {
    for (const std::string& name : names) {
      Meeting meeting;
      alignas(128) std::atomic<unsigned> ball = 0;
      sw::threads::launch(sw::Mesh{2}, [&](const auto& mesh) {
        ThreadTeam team(meeting, mesh.rank(), 2);
        Contender(mesh, team, &ball, "threads").run(name);
      });
    }
    return 0;
  }
  const bool overlaps = !names.empty() && names[0].starts_with("overlap/");
  int level = 0;
  MPI_Init_thread(&argc, &argv, overlaps ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
  for (const std::string& name : names) {
    if (overlaps) {
      overlap(name);
      continue;
    }
    MpiTeam team;
    team.require(2, name);
    const auto mesh = sw::mpi::make_mesh(MPI_COMM_WORLD, sw::Mesh{2});
    for (const char* contender : {"shared", "private"})
      Contender(mesh, team, SharedBall(team).word, contender).run(name);
  }
  MPI_Finalize();
}
