// SPDX-License-Identifier: MIT
// Every kind of prepared call behind one interface, so that one test can be run over them all.
#pragma once

#include <functional>
#include <shardwright/halo.hpp>
#include <shardwright/moe.hpp>
#include <shardwright/reshard.hpp>

#include "support/typed_move.hpp"

namespace testing {

using Resources = sw::Resources<harness::Backend::Stream>;

/// A call among `ranks` ranks, in which rank 0 needs something from another.
struct PreparedCall {
  static constexpr int ranks = 4;

  struct Operand {
    std::int64_t elements = 0;  // of four bytes
    enum { input, gate, ids, output } role = input;
  };
  using Pointers = std::span<float* const>;  // one for each operand

  std::int64_t workspace_bytes = 0;
  std::vector<Operand> operands;
  std::function<void(Pointers, const Resources&)> run;
  /// What must have been called before `run`, if anything.
  std::function<void(const Resources&)> before = {};
};

struct CallKind {
  std::string name;
  std::function<PreparedCall(const Line&)> prepare;
  bool needs_scratch = false;
  /// Whether, on threads, it sees that two ranks were given the same output, or the same workspace.
  bool compares_outputs = true;
  bool compares_workspaces = true;
};

namespace prepared {

using Matrix = sw::DynShape<2>;
using Operand = PreparedCall::Operand;
using Pointers = PreparedCall::Pointers;

/// Experts for 3 tokens that choose 2 of 8, so that every rank has rows from another.
inline std::vector<std::int32_t> ids_of(int rank) {
  std::vector<std::int32_t> ids;
  for (int slot = 0; slot < 6; ++slot) ids.push_back((2 * rank + 2 + slot) % 8);
  return ids;
}

template <class Call>
PreparedCall of_move(Call prepared, const Matrix& in, const Matrix& out, bool started) {
  const auto call = std::make_shared<Call>(std::move(prepared));
  return {call->workspace_bytes(),
          {{in.size()}, {out.size(), Operand::output}},
          [=](Pointers at, const Resources& with) {
            const auto from = sw::make_view(at[0], in);
            const auto to = sw::make_view(at[1], out);
            started ? call->start(from, to, with).wait() : (*call)(from, to, with);
          }};
}

inline PreparedCall of_barrier(const Line& mesh, bool started) {
  const auto call = std::make_shared<sw::Barrier<Line>>(sw::prepare_barrier(mesh));
  return {
      0, {}, [=](Pointers, const Resources& with) { started ? call->start(with).wait() : (*call)(with); }};
}

inline PreparedCall of_counts(const Line& mesh, bool started) {
  const auto call = std::make_shared<sw::RowExchange<float, 2, Line>>(
      sw::prepare_all_to_all_counts<float>(mesh, Matrix{3, 4}));
  return {call->workspace_bytes(), {{32}, {32, Operand::output}}, [=](Pointers at, const Resources& with) {
            const std::int64_t counts[] = {2, 2, 2, 2};
            const auto from = sw::make_view(at[0], Matrix{8, 4});
            const auto to = sw::make_view(at[1], Matrix{8, 4});
            started ? call->start(from, counts, to, counts, with).wait()
                    : (*call)(from, counts, to, counts, with);
          }};
}

/// One that takes a single view.
template <class Call>
PreparedCall of_array(Call prepared, const Matrix& shape, Operand operand, bool started) {
  const auto call = std::make_shared<Call>(std::move(prepared));
  return {call->workspace_bytes(), {operand}, [=](Pointers at, const Resources& with) {
            started ? call->start(sw::make_view(at[0], shape), with).wait()
                    : (*call)(sw::make_view(at[0], shape), with);
          }};
}

/// Each even rank receives from the next.
inline PreparedCall of_pairs(const Line& mesh, bool started) {
  const Matrix shape{8, 4};
  return mesh.rank() % 2 == 0
             ? of_array(sw::prepare_recv<float>(mesh, shape, mesh.rank() + 1), shape, {32, Operand::output},
                        started)
             : of_array(sw::prepare_send<float>(mesh, shape, mesh.rank() - 1), shape, {32}, started);
}

/// A list of a copy and a sum, each of `size` elements.
inline PreparedCall of_reshard(const Line& mesh, std::int64_t size, const sw::ReshardConfig& config,
                               bool started) {
  const sw::DynElement floats = sw::DynElement::of<float>();
  sw::ReshardList list;
  list.add("copy", {size}, floats, {{4}, {S0{}}}, {{4}, {S0{}}, {1, 2, 3, 0}});
  list.add("sum", {size}, floats, {{4}, {Partial{}}}, {{4}, {R{}}});
  const auto call = std::make_shared<sw::Reshard<Line, sw::Reduce<float>>>(
      sw::prepare_reshard<sw::Reduce<float>>(mesh, list, config));
  return {call->workspace_bytes(),
          {{size / 4}, {size}, {size / 4, Operand::output}, {size, Operand::output}},
          [=](Pointers at, const Resources& with) {
            const sw::Shape part{size / 4};
            const sw::Shape all{size};
            const sw::DynView inputs[] = {sw::make_view(at[0], part), sw::make_view(at[1], all)};
            const sw::DynView outputs[] = {sw::make_view(at[2], part), sw::make_view(at[3], all)};
            started ? call->start(inputs, outputs, with).wait() : (*call)(inputs, outputs, with);
          }};
}

/// The router's views of its operands.
inline auto tokens(float* at) { return sw::make_view(at, Matrix{3, 4}); }
inline auto rows(float* at) { return sw::make_view(at, Matrix{24, 4}); }
inline auto slots(float* at) { return sw::make_view(at, Matrix{3, 2}); }
inline auto ids(float* at) { return sw::make_view(reinterpret_cast<std::int32_t*>(at), Matrix{3, 2}); }

using Router = sw::moe::Router<Line>;
using RouterStep = void (*)(Router&, Pointers, const Resources&);

inline PreparedCall of_router(const Line& mesh, sw::moe::Keep keep, std::vector<Operand> operands,
                              RouterStep step) {
  const auto router = std::make_shared<Router>(
      sw::moe::prepare_router(mesh, {.experts = 8,
                                     .top_k = 2,
                                     .max_tokens = 3,
                                     .max_row_bytes = 16,
                                     .keep = keep,
                                     .capacity = keep == sw::moe::Keep::all ? 0 : 3}));
  return {router->workspace_bytes(), std::move(operands),
          [=](Pointers at, const Resources& with) { step(*router, at, with); },
          [=](const Resources& with) {
            const auto chosen = holding(mesh, Matrix{3, 2}, ids_of(mesh.rank()));
            const auto weights = filled(mesh, Matrix{3, 2}, 1.0F);
            router->route(chosen.local(), weights.local(), with);
          }};
}

inline void add_collectives(std::vector<CallKind>& kinds, bool started) {
  const std::string form = started ? ", started" : "";
  const Matrix whole{8, 4};
  const Matrix band{2, 4};
  const Matrix column{8, 1};
  const auto add = [&](const char* name, const Matrix& in, const Matrix& out, auto prepare) {
    kinds.push_back(
        {name + form, [=](const Line& mesh) { return of_move(prepare(mesh, whole), in, out, started); }});
  };
  add("redistribute", band, column,
      [](auto& mesh, auto shape) { return sw::prepare<float, Sharding<S0>, Sharding<S1>>(mesh, shape); });
  add("Stepwise", band, column, [](auto& mesh, auto shape) {
    return sw::prepare<float, Sharding<S0>, Sharding<S1>, sw::Stepwise>(mesh, shape);
  });
  kinds.back().needs_scratch = true;
  add("all_gather", band, whole,
      [](auto& mesh, auto shape) { return sw::prepare_all_gather<float, 0>(mesh, shape); });
  add("all_reduce", whole, whole,
      [](auto& mesh, auto shape) { return sw::prepare_all_reduce<float>(mesh, shape); });
  add("reduce_scatter", whole, band,
      [](auto& mesh, auto shape) { return sw::prepare_reduce_scatter<float, 0>(mesh, shape); });
  add("shard_dim_alltoall", band, column,
      [](auto& mesh, auto shape) { return sw::prepare_shard_dim_alltoall<float, 0, 1>(mesh, shape); });
  add("all_to_all", Matrix{4, 2}, Matrix{4, 2},
      [](auto& mesh, auto) { return sw::prepare_all_to_all<float, 0>(mesh, Matrix{16, 2}); });
  for (const bool scatters : {false, true})
    kinds.push_back({(scatters ? "mesh_scatter" : "mesh_broadcast") + form, [=](const Line& mesh) {
                       return of_move(scatters ? sw::prepare_mesh_scatter<float, 0>(mesh, whole, {1})
                                               : sw::prepare_mesh_broadcast<float>(mesh, whole, {1}),
                                      mesh.rank() == 1 ? whole : Matrix{0, 0}, scatters ? band : whole,
                                      started);
                     }});
  add("shift", band, band, [](auto& mesh, auto) { return sw::prepare_shift<float>(mesh, Matrix{2, 4}); });
  kinds.push_back({"send and recv" + form, [=](const Line& mesh) { return of_pairs(mesh, started); }, false,
                   false, false});
  kinds.push_back({"halo" + form, [=](const Line& mesh) {
                     return of_array(sw::prepare_halo<float, Sharding<S1>>(mesh, whole, {{0, 1}, {0, 1}}),
                                     {8, 3}, {24}, started);
                   }});
  kinds.push_back({"halo backward" + form,
                   [=](const Line& mesh) {
                     return of_array(
                         sw::prepare_halo_backward<float, Sharding<S1>>(mesh, whole, {{0, 1}, {0, 1}}),
                         {8, 3}, {24}, started);
                   },
                   true});
  kinds.push_back({"barrier" + form, [=](const Line& mesh) { return of_barrier(mesh, started); }});
  kinds.push_back(
      {"all_to_all with counts" + form, [=](const Line& mesh) { return of_counts(mesh, started); }});
}

inline void add_reshards(std::vector<CallKind>& kinds) {
  const auto add = [&](const char* name, std::int64_t size, const sw::ReshardConfig& config,
                       bool started = false) {
    kinds.push_back({name, [=](const Line& mesh) { return of_reshard(mesh, size, config, started); },
                     config.sum_within_hosts, false});
  };
  add("reshard", 64, {1 << 16, {0, 0, 0, 0}});
  add("reshard, started", 64, {1 << 16, {0, 0, 0, 0}}, true);
  add("reshard with sums within hosts", 1024, {1 << 16, {0, 0, 1, 1}, true});
}

inline void add_router_steps(std::vector<CallKind>& kinds, sw::moe::Keep keep) {
  const auto add = [&](const std::string& name, const std::vector<Operand>& operands, RouterStep step) {
    kinds.push_back(
        {name + (keep == sw::moe::Keep::all ? "" : ", keeping the heaviest"),
         [=](const Line& mesh) { return of_router(mesh, keep, operands, step); }, false, false,
         std::ranges::any_of(operands, [](const Operand& operand) { return operand.role == Operand::ids; })});
  };
  constexpr auto out = Operand::output;
  add("route", {{6, Operand::ids}, {6, Operand::gate}},
      [](Router& router, Pointers at, const Resources& with) {
        router.route(ids(at[0]), slots(at[1]), with);
      });
  add("dispatch with ids", {{12}, {6, Operand::ids}, {6, Operand::gate}, {96, out}},
      [](Router& router, Pointers at, const Resources& with) {
        router.dispatch(tokens(at[0]), ids(at[1]), slots(at[2]), rows(at[3]), with);
      });
  add("dispatch", {{12}, {96, out}}, [](Router& router, Pointers at, const Resources& with) {
    router.dispatch(tokens(at[0]), rows(at[1]), with);
  });
  add("combine", {{96}, {6}, {12, out}}, [](Router& router, Pointers at, const Resources& with) {
    router.combine(rows(at[0]), slots(at[1]), tokens(at[2]), with);
  });
  add("dispatch_backward", {{96}, {12, out}}, [](Router& router, Pointers at, const Resources& with) {
    router.dispatch_backward(rows(at[0]), tokens(at[1]), with);
  });
  if (keep == sw::moe::Keep::all) {
    add("route, started", {{6, Operand::ids}}, [](Router& router, Pointers at, const Resources& with) {
      router.start_route(ids(at[0]), with).wait();
    });
    add("combine_backward, started", {{12}, {96}, {6}, {96, out}},
        [](Router& router, Pointers at, const Resources& with) {
          router.start_combine_backward(tokens(at[0]), rows(at[1]), slots(at[2]), rows(at[3]), with).wait();
        });
    add("dispatch, started", {{12}, {96, out}}, [](Router& router, Pointers at, const Resources& with) {
      router.start_dispatch(tokens(at[0]), rows(at[1]), with).wait();
    });
    add("combine, started", {{96}, {6}, {12, out}}, [](Router& router, Pointers at, const Resources& with) {
      router.start_combine(rows(at[0]), slots(at[1]), tokens(at[2]), with).wait();
    });
  }
  add("combine_backward", {{12}, {96}, {6}, {96, out}, {6, out}},
      [](Router& router, Pointers at, const Resources& with) {
        router.combine_backward(tokens(at[0]), rows(at[1]), slots(at[2]), rows(at[3]), slots(at[4]), with);
      });
}

}  // namespace prepared

inline std::vector<CallKind> every_prepared_call() {
  std::vector<CallKind> kinds;
  for (const bool started : {false, true}) prepared::add_collectives(kinds, started);
  prepared::add_reshards(kinds);
  for (const auto keep : {sw::moe::Keep::all, sw::moe::Keep::heaviest})
    prepared::add_router_steps(kinds, keep);
  return kinds;
}

}  // namespace testing
