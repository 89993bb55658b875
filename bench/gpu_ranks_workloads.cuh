// SPDX-License-Identifier: MIT
// The workloads of gpu_bench that run on several ranks, of either back end: collectives and MoE.
#pragma once

#include <shardwright/moe.hpp>

#include "gpu_measure.cuh"

namespace gpu_bench {

/// What a rank's workloads are called, and what they are timed beside.
struct Setting {
  std::string prefix;
  const char* ours;
  const GpuRank* nccl = nullptr;  ///< if each rank has a GPU: for hand-written NCCL
  float* spare = nullptr;         ///< if they share one: for cudaMemcpyAsync

  /// Rank 0 copies for all ranks, so that as many bytes are read and written together.
  std::vector<Contender> with_memcpy(const auto& mesh, Index floats_touched,
                                     const std::function<void()>& call) const {
    const auto copy = [&mesh, memory = spare, floats = floats_touched / 2] {
      if (mesh.rank() == 0)
        ok(cudaMemcpyAsync(memory + floats, memory, static_cast<std::size_t>(floats * 4),
                           cudaMemcpyDeviceToDevice, mesh.backend().default_stream()));
    };
    std::vector<Contender> all(1, Contender{ours, call});
    if (spare != nullptr) all.push_back({"memcpy", copy, false});
    return all;
  }
};

/// What `Setting::spare` needs for the workloads below.
inline std::size_t spare_bytes() { return static_cast<std::size_t>(4 * 4 * side * side); }

/// gpu_torch_peer.py has the same workloads. Token t of the whole mesh chooses the experts of group t % 8, so
/// each expert's rows are every eighth token.
void experts(const auto& mesh, const Setting& setting) {
  constexpr int top_k = 8, groups = 8;
  const Index all_tokens = side / 2, tokens = all_tokens / mesh.size(), hidden = side / 4,
              each = all_tokens / groups;
  const Index first = tokens * mesh.rank();
  auto router =
      sw::moe::prepare_router(mesh, {groups * top_k, top_k, tokens, hidden * 4, sw::moe::Keep::all, 0, true});
  auto id_bits = matrix(mesh, tokens, top_k, [&](Index token, Index slot) {
    return std::bit_cast<float>(static_cast<int>((first + token) % groups * top_k + slot));
  });
  const auto ids =
      sw::make_view(reinterpret_cast<const int*>(id_bits.local().data()), sw::Shape{tokens, top_k});
  const Expected own = [&](Index token, Index column) { return value_at(first + token, column); };
  auto weights = matrix(mesh, tokens, top_k, [](Index, Index) { return 1.0F / top_k; });
  auto x = matrix(mesh, tokens, hidden, own);
  auto y = matrix(mesh, tokens, hidden);
  auto rows = matrix(mesh, tokens * top_k, hidden);
  const Expected dispatched = [&](Index row, Index column) {
    row += first * top_k;
    return value_at(row % each * groups + row / each / top_k, column);
  };
  const auto run = [&](const char* name, View out, const Expected& expected,
                       const std::function<void()>& call) {
    compare(mesh, setting.prefix + name, out, expected,
            setting.with_memcpy(mesh, all_tokens * (top_k + 1) * hidden, call));
  };
  run("moe/route_and_dispatch", rows.local(), dispatched,
      [&] { router.dispatch(x.local(), ids, rows.local()); });
  run("moe/dispatch", rows.local(), dispatched, [&] { router.dispatch(x.local(), rows.local()); });
  run("moe/combine", y.local(), own, [&] { router.combine(rows.local(), weights.local(), y.local()); });
}

/// The hand-written packing for Shard<0> -> Shard<1>: part p of every row goes to slot p.
static __global__ void pack_columns(const float4* in, float4* slots, Index rows, Index part, Index parts) {
  const Index i = Index{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < rows * part * parts)
    slots[i] = in[i / part % rows * part * parts + i / (rows * part) * part + i % part];
}

/// On square matrices of about `length` floats a side. gpu_torch_peer.py has those for ranks on one GPU.
void collectives(const auto& mesh, const Setting& setting, Index length) {
  const int n = mesh.size();
  const Index part = length / n / 4 * 4;
  const Index all = part * n;
  const Index first = part * mesh.rank();
  const auto count = static_cast<std::size_t>(part * all);
  auto rows = matrix(mesh, part, all, [&](Index i, Index j) { return value_at(first + i, j); });
  auto terms = matrix(mesh, all, all);
  auto whole = matrix(mesh, all, all);
  auto summed = matrix(mesh, part, all);
  auto columns = matrix(mesh, all, part);
  const auto total = [&](Index i, Index j) { return static_cast<float>(n) * value_at(i, j); };
  ncclComm_t communicator = setting.nccl == nullptr ? nullptr : setting.nccl->communicator;
  cudaStream_t stream = mesh.backend().default_stream();
  // All ranks together read and write so many `matrices`.
  const auto run = [&](const char* name, int matrices, auto call, auto& in, auto& out,
                       const Expected& expected, const auto& by_hand) {
    auto contenders = setting.with_memcpy(mesh, matrices * all * all, [&] { call(in.local(), out.local()); });
    if (communicator != nullptr)
      contenders.push_back({"by_hand", [&] { ok(by_hand(in.local().data(), out.local().data())); }});
    compare(mesh, sw::detail::text({setting.prefix, name, "/", all * all / 256, "KiB"}), out.local(),
            expected, contenders);
  };
  const sw::Shape shape{all, all};
  run("all_gather", 1 + n, sw::prepare_all_gather<float, 0>(mesh, shape), rows, whole, value_at,
      [&](float* in, float* out) { return ncclAllGather(in, out, count, ncclFloat, communicator, stream); });
  run("all_reduce", 2 * n, sw::prepare_all_reduce<float>(mesh, shape), terms, whole, total,
      [&](float* in, float* out) {
        return ncclAllReduce(in, out, count * n, ncclFloat, ncclSum, communicator, stream);
      });
  run(
      "reduce_scatter", n + 1, sw::prepare_reduce_scatter<float, 0>(mesh, shape), terms, summed,
      [&](Index i, Index j) { return total(first + i, j); },
      [&](float* in, float* out) {
        return ncclReduceScatter(in, out, count, ncclFloat, ncclSum, communicator, stream);
      });
  run("broadcast", 1 + n, sw::prepare_mesh_broadcast<float>(mesh, shape), terms, whole, value_at,
      [&](float* in, float* out) {
        return ncclBroadcast(in, out, count * n, ncclFloat, 0, communicator, stream);
      });
  run(
      "rows_to_columns", 2, sw::prepare_shard_dim_alltoall<float, 0, 1>(mesh, shape), rows, columns,
      [&](Index i, Index j) { return value_at(i, first + j); },
      [&](float* in, float* out) {
        float* slots = summed.local().data();
        pack_columns<<<static_cast<unsigned>(count / 4 / 256 + 1), 256, 0, stream>>>(
            reinterpret_cast<float4*>(in), reinterpret_cast<float4*>(slots), part, part / 4, n);
        return ncclAlltoAll(slots, out, count / n, ncclFloat, communicator, stream);
      });
}

}  // namespace gpu_bench
