// SPDX-License-Identifier: MIT
// What the kernels execute on large inputs, counted by the emulator. It prints the figures of docs/gpu.md.
// This program is built for compute capability 9.0, which converts 8-bit floats in hardware.
#include <shardwright/nccl.cuh>

#include <shardwright/moe.hpp>
#include <shardwright/token_drop.hpp>

#include "support/checks.hpp"
#include "support/device_data.hpp"

namespace {

using namespace testing;
using namespace sw::detail;
namespace emulator = sw::emulator;
using emulator::Profile;
using sw::Mesh, sw::Shape;

constexpr Index side = 512;

/// The most that a kind of kernel may cost. Three kernels on single bytes miss the usual gates, and have
/// their own.
struct Gate {
  double instructions;           ///< for each byte that must be read or written
  bool vectors = true;           ///< nine tenths of its bytes move 16 at a time
  bool follows_indices = false;  ///< it reads single elements, wherever they are
  Index least_in_flight = 32 << 10;
};
constexpr Gate copying{3};
constexpr Gate summing{.instructions = 6, .least_in_flight = 24 << 10};

Profile check_gate(const Line& mesh, const std::string& name, Index bytes, const Gate& gate,
                   const std::function<void()>& work) {
  CAPTURE(name);
  sw::nccl::synchronize(mesh);
  emulator::start_profile();
  work();
  sw::nccl::synchronize(mesh);
  const Profile seen = emulator::stop_profile();
  const double instructions = static_cast<double>(seen.instructions) / static_cast<double>(bytes);
  const std::size_t moved = gate.follows_indices ? seen.bytes_stored : seen.bytes_loaded + seen.bytes_stored;
  std::printf("%-42s %5.2f instructions a byte, %3zu KiB in flight\n", name.c_str(), instructions,
              seen.bytes_in_flight >> 10);
  CHECK(seen.kernels > 0);
  CHECK(instructions <= gate.instructions);
  CHECK(seen.bytes_in_flight >= gate.least_in_flight);
  CHECK(seen.uncoalesced_stores == 0);
  CHECK(seen.bank_conflicts == 0);
  if (!gate.follows_indices) CHECK(seen.uncoalesced_loads == 0);
  if (gate.vectors) CHECK(seen.vector_bytes >= moved / 10 * 9);
  return seen;
}

void on_one_rank(const std::function<void(const Line&)>& body) { harness::launch(Mesh{1}, body); }

template <class T>
struct Matrix {
  sw::LocalTensor<T, 2, Line> memory;
  sw::View<T, 2> view;

  /// Its rows begin `offset` elements into those of a wider one.
  Matrix(const Line& mesh, Index rows, Index columns, Index offset = 0)
      : memory(mesh, Shape{rows, offset + columns}, true), view(memory.local().slice(1, offset, columns)) {}
};

template <class T>
std::string named(const char* what) {
  return text({what, ", ", to_text(element_type<T>)});
}

template <class A, class From, class To>
void check_job(const Line& mesh, const char* what, const Gate& gate, Combine combine,
               std::initializer_list<sw::View<From, 2>> sources, sw::View<To, 2> target) {
  const Box box = Box::whole(dims_of(target));
  JobList jobs;
  jobs.open(job_between(box, element_type<From>, element_type<To>, combine));
  for (const auto& source : sources) jobs.add_source(operand_of(buffer_of(source), box, sizeof(From)));
  jobs.add_target(operand_of(buffer_of(target), box, sizeof(To)));
  jobs.close();
  const auto bytes = static_cast<Index>(sources.size() * sizeof(From) + sizeof(To)) * target.size();
  check_gate(mesh, named<To>(what), bytes, gate,
             [&] { mesh.backend().launch<A>(jobs.batch(0, 1), mesh.backend().default_stream()); });
}

TEST_CASE_TEMPLATE("copies", T, std::uint8_t, sw::Half, float, double) {
  on_one_rank([](const Line& mesh) {
    const auto copy = [&](const char* what, sw::View<T, 2> from, sw::View<T, 2> to,
                          const Gate& gate = copying) {
      check_job<Arithmetic<T>>(mesh, what, gate, Combine::copy, {from}, to);
    };
    using M = Matrix<T>;
    constexpr Index vector = 16 / sizeof(T);
    copy("dense", M(mesh, side, side).view, M(mesh, side, side).view);
    copy("rows of 33 vectors", M(mesh, side, 33 * vector, vector).view, M(mesh, side, 33 * vector).view);
    copy("rows of 64 bytes", M(mesh, 16 * side, 4 * vector, 4 * vector).view,
         M(mesh, 16 * side, 4 * vector).view);
    copy("misaligned source", M(mesh, side, side, 1).view, M(mesh, side, side).view);
    copy("both misaligned", M(mesh, 128, 4 * side + 1, 2).view, M(mesh, 128, 4 * side + 1).view);
    if constexpr (sizeof(T) > 1) {  // sides just past a whole number of segments and of tiles
      copy("misaligned rows of 521", M(mesh, side, 521, 2).view, M(mesh, side, 521).view);
      copy("transposed, 521 a side", M(mesh, 521, 521).view.permute({1, 0}), M(mesh, 521, 521).view,
           {.instructions = 3, .vectors = false});
    }
    copy("transposed", M(mesh, side, side).view.permute({1, 0}), M(mesh, side, side).view);
    copy("transposed and misaligned", M(mesh, side, side, 1).view.permute({1, 0}),
         M(mesh, side, side, 3).view, {.instructions = sizeof(T) == 1 ? 5 : 3, .vectors = false});
  });
}

TEST_CASE_TEMPLATE("sums", T, __nv_fp8_e4m3, sw::Half, sw::BFloat16, float, double) {
  on_one_rank([](const Line& mesh) {
    using M = Matrix<T>;
    using A = Arithmetic<T, Op::sum>;
    const Gate gate = sizeof(T) == 1 ? Gate{.instructions = 6, .least_in_flight = 15 << 10} : summing;
    Gate shifting = gate;
    if (sizeof(T) == 1) shifting.instructions = 7;
    check_job<A>(mesh, "sum of two", gate, Combine::reduce,
                 {M(mesh, side, side).view, M(mesh, side, side).view}, M(mesh, side, side).view);
    check_job<A>(mesh, "sum of two, misaligned", shifting, Combine::reduce,
                 {M(mesh, 128, 4 * side, 1).view, M(mesh, 128, 4 * side).view},
                 M(mesh, 128, 4 * side, 3).view);
  });
}

TEST_CASE_TEMPLATE("conversions", T, sw::Half, sw::BFloat16) {
  on_one_rank([](const Line& mesh) {
    Gate gate = summing;
    gate.vectors = false;  // four floats become 8 bytes
    for (const int offset : {0, 1})
      check_job<Converting>(mesh, offset == 0 ? "from float" : "from float, misaligned", gate,
                            Combine::convert, {Matrix<float>(mesh, side, side, offset).view},
                            Matrix<T>(mesh, side, side).view);
  });
}

/// Every `step`-th token.
auto every(const Line& mesh, int step, int count) {
  std::vector<std::int32_t> tokens;
  for (int i = 0; i < count; ++i) tokens.push_back(i * step + 1);
  return holding(mesh, Shape{1, count}, tokens);
}

TEST_CASE_TEMPLATE("tokens", T, sw::BFloat16, float) {
  on_one_rank([](const Line& mesh) {
    for (const Index channels : {2048, 2047}) {
      const auto indices = every(mesh, 2, 128);
      sw::LocalTensor<T, 3, Line> all(mesh, Shape{1, 256, channels}, true);
      sw::LocalTensor<T, 3, Line> kept(mesh, Shape{1, 128, channels}, true);
      const Index bytes = kept.local().size() * Index{sizeof(T)};
      const auto name = [&](const char* what) {
        return named<T>(what) + (channels % 2 == 0 ? "" : ", misaligned");
      };
      check_gate(mesh, name("gather"), 2 * bytes, copying,
                 [&] { sw::gather_kept_tokens(mesh, all.local(), indices.local(), kept.local()); });
      check_gate(mesh, name("scatter"), 2 * bytes, copying,
                 [&] { sw::scatter_kept_tokens(mesh, kept.local(), indices.local(), all.local()); });
      check_gate(mesh, name("scatter and add"), 3 * bytes, summing,
                 [&] { sw::gather_kept_tokens_backward(mesh, kept.local(), indices.local(), all.local()); });
      if (channels % 2 == 0)
        check_gate(mesh, name("gather in place"), 2 * bytes, copying, [&] {
          sw::gather_kept_tokens(mesh, all.local(), indices.local(), all.local().slice(1, 0, 128));
        });
    }
  });
}

TEST_CASE_TEMPLATE("masks", T, std::uint8_t, sw::Half, float) {
  on_one_rank([](const Line& mesh) {
    for (const int count : {512, 509}) {
      const auto indices = every(mesh, 2, count);
      sw::LocalTensor<T, 4, Line> mask(mesh, Shape{1, 1, 1024, 1024}, true);
      sw::LocalTensor<T, 4, Line> kept(mesh, Shape{1, 1, count, count}, true);
      check_gate(mesh, named<T>(count == 512 ? "mask" : "mask, misaligned"),
                 2 * kept.local().size() * Index{sizeof(T)},
                 {.instructions = sizeof(T) == 1 ? 4 : 3,
                  .follows_indices = true,
                  .least_in_flight = (sizeof(T) == 1 ? 30 : 32) << 10},
                 [&] { sw::gather_kept_mask(mesh, mask.local(), indices.local(), kept.local()); });
    }
  });
}

/// Token t chooses experts t, t + 1 and so on.
auto gate_of(const Line& mesh, Index tokens, int top_k, int experts) {
  std::vector<std::int32_t> ids;
  for (Index slot = 0; slot < tokens * top_k; ++slot)
    ids.push_back(static_cast<std::int32_t>((slot / top_k + slot % top_k) % experts));
  return holding(mesh, Shape{tokens, top_k}, ids);
}

TEST_CASE_TEMPLATE("experts' rows", T, sw::Half, sw::BFloat16, float) {
  on_one_rank([](const Line& mesh) {
    constexpr Index tokens = 32, top_k = 8;
    for (const Index columns : {2048, 2047}) {
      auto router = sw::moe::prepare_router(mesh, {64, top_k, tokens, columns * 4});
      const Matrix<T> x(mesh, tokens, columns), rows(mesh, tokens * top_k, columns);
      const Matrix<float> weights(mesh, tokens, top_k);
      router.route(gate_of(mesh, tokens, top_k, 64).local());
      const Index bytes = (1 + top_k) * x.view.size() * Index{sizeof(T)};
      const auto name = [&](const char* what) {
        return named<T>(what) + (columns % 2 == 0 ? "" : ", misaligned");
      };
      check_gate(mesh, name("dispatch"), bytes, copying, [&] { router.dispatch(x.view, rows.view); });
      check_gate(mesh, name("combine"), bytes, summing,
                 [&] { router.combine(rows.view, weights.view, x.view); });
    }
  });
}

TEST_CASE("dispatch reads a token once on its own rank, and once where it arrives") {
  harness::launch(Mesh{2},
                  [](const Line& mesh) {
                    constexpr Index tokens = 32, top_k = 7, columns = 1024;
                    // All slots are for rank 1's experts.
                    auto router = sw::moe::prepare_router(mesh, {.experts = 8,
                                                                 .top_k = top_k,
                                                                 .max_tokens = tokens,
                                                                 .max_row_bytes = columns * 4,
                                                                 .owners = std::vector(8, 1)});
                    const Matrix<float> x(mesh, tokens, columns), rows(mesh, router.max_rows(), columns);
                    router.route(gate_of(mesh, tokens, top_k, 8).local());
                    const Index bytes = (mesh.rank() == 0 ? 2 : 2 * (1 + top_k)) * tokens * columns * 4;
                    const Profile seen =
                        check_gate(mesh, mesh.rank() == 0 ? "dispatch, leaving" : "dispatch, arriving", bytes,
                                   copying, [&] { router.dispatch(x.view, rows.view); });
                    const std::size_t read = seen.vector_bytes - seen.bytes_stored;
                    CHECK(seen.bytes_stored == (mesh.rank() == 0 ? 1 : 2 * top_k) * tokens * columns * 4);
                    CHECK(read == (mesh.rank() == 0 ? 1 : 2) * tokens * columns * 4);
                  },
                  {});
}

TEST_CASE("routing is at most 6 kernels at any size, and in the fixed form never waits") {
  using sw::moe::Keep;
  for (const Index tokens : {1, 256, 4096}) {
    for (const int form : {0, 1, 2, 3}) {
      harness::launch(
          Mesh{2},
          [&](const Line& mesh) {
            const Keep keep = form < 2 ? Keep::all : Keep::heaviest;
            const bool fixed = form % 2 == 1;
            auto router =
                sw::moe::prepare_router(mesh, {64, 8, tokens, 16, keep, form < 2 ? 0 : 20, fixed, 4});
            const auto ids = gate_of(mesh, tokens, 8, 64);
            const Matrix<float> weights(mesh, tokens, 8), x(mesh, tokens, 4),
                rows(mesh, router.max_rows(), 4);
            emulator::reset_counters();
            router.route(ids.local(), weights.view);
            const emulator::Counters routing = emulator::counters();
            if (mesh.rank() == 0)
              std::printf("routing %6d slots%s%s: %zu kernels\n", static_cast<int>(tokens * 8),
                          fixed ? ", fixed" : "", form < 2 ? "" : ", heaviest", routing.kernel_launches);
            CHECK(routing.kernel_launches <= 6);
            CHECK(routing.memsets + routing.device_allocations == 0);
            if (tokens > 256) return;
            router.dispatch(x.view, rows.view);
            router.combine(rows.view, weights.view, x.view);
            const emulator::Counters all = emulator::counters();
            CHECK(all.kernel_launches - routing.kernel_launches <= 5);  // one zeroes the padding
            if (fixed) CHECK(all.host_synchronizations + all.queries + all.copies == 0);
          },
          {});
    }
  }
}

TEST_CASE_TEMPLATE("every pair of 8-bit floats adds as on the host", T, __nv_fp8_e4m3, __nv_fp8_e5m2) {
  const harness::Demand ordered(harness::demands.ordered_reductions);
  harness::launch(Mesh{2},
                  [](const Line& mesh) {
                    const auto term = [](int rank, int pair) {
                      return bits_as<T>(static_cast<std::uint8_t>(pair >> 8 * rank));
                    };
                    std::vector<T> terms;
                    for (int pair = 0; pair < 65535; ++pair) terms.push_back(term(mesh.rank(), pair));
                    auto x = holding(mesh, Shape{terms.size()}, terms);
                    sw::all_reduce(mesh, x.local());
                    int pair = 0;
                    int wrong = 0;
                    for (const T sum : read(mesh, x.local())) {
                      const T expected(static_cast<float>(term(0, pair)) + static_cast<float>(term(1, pair)));
                      const bool is_nan = std::isnan(static_cast<float>(expected));
                      wrong += is_nan ? !std::isnan(static_cast<float>(sum)) : sum.__x != expected.__x;
                      ++pair;
                    }
                    CHECK(wrong == 0);
                  },
                  {});
}

}  // namespace
