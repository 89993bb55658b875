// SPDX-License-Identifier: MIT
// The GPU kernels beside cudaMemcpyAsync, and the collectives beside hand-written NCCL: `gpu_bench
// [--rehearse]
// [--tune | --peer]`. A rehearsal is small enough for the emulator. It checks results; its times mean
// nothing. With
// --tune it times the kernels in each launch shape, and prints the best as a `Tuning`. With --peer it times
// the peer back end.
#include <numeric>
#include <random>
#include <set>
#include <shardwright/token_drop.hpp>

#include "gpu_ranks_workloads.cuh"
#include "support/reference_draw.hpp"

namespace {

using namespace gpu_bench;
using Device = sw::nccl::DeviceMesh<sw::DynMesh<1>>;
using Matrix = sw::LocalTensor<float, 2, Device>;

/// One job, as an executor would launch it.
template <class A, class T>
void launch(const Device& mesh, std::initializer_list<sw::View<T, 2>> sources, sw::View<T, 2> target) {
  using namespace sw::detail;
  const Box box = Box::whole(dims_of(target));
  JobList jobs;
  jobs.open(job_of(box, sizeof(T), sources.size() == 1 ? Combine::copy : Combine::reduce));
  for (const auto& source : sources) jobs.add_source(operand_of(buffer_of(source), box, sizeof(T)));
  jobs.add_target(operand_of(buffer_of(target), box, sizeof(T)));
  jobs.close();
  mesh.backend().launch<A>(jobs.batch(0, 1), mesh.backend().default_stream());
}

/// gpu_torch_peer.py has the same workloads. memcpy moves as many bytes, read and written together.
void kernels(const Device& mesh) {
  using Copy = sw::detail::Arithmetic<float>;
  Matrix wide = matrix(mesh, side, 2 * side);
  Matrix square = matrix(mesh, side, side);
  Matrix result = matrix(mesh, side, side);
  Matrix spare = matrix(mesh, side, 2 * side);
  const View out = result.local();
  const auto run = [&](const char* name, const Expected& expected, const std::function<void()>& ours,
                       Index sources = 1) {
    const auto memcpy = [&] {
      ok(cudaMemcpyAsync(spare.local().data(), wide.local().data(),
                         static_cast<std::size_t>(out.size() * 2 * (sources + 1)), cudaMemcpyDeviceToDevice,
                         mesh.backend().default_stream()));
    };
    compare(mesh, std::string("kernel/") + name, out, expected, {{"nccl", ours}, {"memcpy", memcpy, false}});
  };
  const auto flat = [](Index i) { return value_at(i / (2 * side), i % (2 * side)); };
  run("dense", value_at, [&] { launch<Copy>(mesh, {square.local()}, out); });
  run("columns", value_at, [&] { launch<Copy>(mesh, {wide.local().slice(1, 0, side)}, out); });
  run(
      "misaligned", [](Index i, Index j) { return value_at(i, j + 1); },
      [&] { launch<Copy>(mesh, {wide.local().slice(1, 1, side)}, out); });
  run(
      "narrow", [&](Index i, Index j) { return flat((i * side + j) / 16 * 32 + j % 16); },
      [&] {
        const sw::Shape rows{out.size() / 16, 16};
        launch<Copy>(mesh, {sw::make_view(wide.local().data(), rows, {32, 1})},
                     sw::make_view(out.data(), rows));
      });
  run(
      "transpose", [](Index i, Index j) { return value_at(j, i); },
      [&] { launch<Copy>(mesh, {square.local().permute({1, 0})}, out); });
  run(
      "pad", [](Index i, Index j) { return j < side - 3 ? value_at(i, j) : 0; },
      [&] { sw::pad_tensor<1>(mesh, square.local().slice(1, 0, side - 3), out); });
  run(
      "sum", [](Index i, Index j) { return 2 * value_at(i, j); },
      [&] {
        launch<sw::detail::Arithmetic<float, sw::detail::Op::sum>>(
            mesh, {square.local(), wide.local().slice(1, 0, side)}, out);
      },
      2);
  run(
      "sum_misaligned", [](Index i, Index j) { return value_at(i, j) + value_at(i, j + 1); },
      [&] {
        launch<sw::detail::Arithmetic<float, sw::detail::Op::sum>>(
            mesh, {square.local(), wide.local().slice(1, 1, side)}, out);
      },
      2);

  // The same memory as 16-bit floats, two in each float.
  using Halves = std::array<sw::BFloat16, 2>;
  const auto halves = [](View floats, Index rows, Index pitch) {
    return sw::make_view(reinterpret_cast<sw::BFloat16*>(floats.data()),
                         sw::Shape{rows, 2 * side * side / rows}, {pitch, 1});
  };
  const auto half_at = [](Index i, Index j) { return std::bit_cast<Halves>(value_at(i, j / 2))[j % 2]; };
  run(
      "transpose_half",
      [&](Index i, Index j) {
        const Index row = 2 * i + 2 * j / side, column = 2 * j % side;
        return std::bit_cast<float>(Halves{half_at(column, row), half_at(column + 1, row)});
      },
      [&] {
        launch<Copy>(mesh, {halves(square.local(), side, 2 * side).permute({1, 0})},
                     halves(out, 2 * side, side));
      });
  run(
      "sum_bfloat16",
      [&](Index i, Index j) {
        return std::bit_cast<float>(
            Halves{sw::BFloat16(2 * half_at(i, 2 * j)), sw::BFloat16(2 * half_at(i, 2 * j + 1))});
      },
      [&] {
        launch<sw::detail::Arithmetic<sw::BFloat16, sw::detail::Op::sum>>(
            mesh, {halves(square.local(), side, 2 * side), halves(wide.local(), side, 4 * side)},
            halves(out, side, 2 * side));
      },
      2);
}

/// gpu_torch_peer.py has the same workloads. Indices are compared as the bits of floats.
void token_dropping(const Device& mesh) {
  const int length = static_cast<int>(side / 4), count = length / 4, channels = 2 * length;
  const int layers = repetitions > 1 ? 24 : 2, batch = 16, mask_batch = 2;
  std::vector<testing::reference::Tokens> drawn;
  for (std::uint32_t row = 0; std::cmp_less(row, layers * batch); ++row)
    drawn.push_back(testing::reference::draw({0, 0, row % batch, row / batch}, length, count));
  auto shuffled = drawn;
  std::mt19937 random(1);
  for (auto& row : shuffled) std::shuffle(row.begin(), row.end(), random);
  const Expected sorted = [&](Index row, Index i) { return std::bit_cast<float>(drawn[row][i]); };
  const auto place_of = [&](Index token) -> Index {  // among the kept tokens, or -1
    const auto& row = drawn[token / length];
    const auto found = std::lower_bound(row.begin(), row.end(), token % length);
    return found == row.end() || *found != token % length ? -1
                                                          : token / length * count + (found - row.begin());
  };

  Matrix index_bits = matrix(mesh, layers * batch, count);
  Matrix unsorted = matrix(mesh, layers * batch, count,
                           [&](Index row, Index i) { return std::bit_cast<float>(shuffled[row][i]); });
  Matrix all = matrix(mesh, batch * length, channels);
  Matrix kept = matrix(mesh, batch * count, channels);
  Matrix result = matrix(mesh, batch * length, channels);
  Matrix spare = matrix(mesh, 3 * batch * length, channels);
  const auto indices = sw::make_view(reinterpret_cast<std::int32_t*>(index_bits.local().data()),
                                     sw::Shape{layers, batch, count});
  const auto first_layer = indices.select(0, 0);
  const auto tokens = [&](Matrix& rows, int each) {
    return sw::make_view(rows.local().data(), sw::Shape{batch, each, channels});
  };
  const auto copy = [&](float* to, const float* from, Index floats) {
    ok(cudaMemcpyAsync(to, from, static_cast<std::size_t>(floats * 4), cudaMemcpyDeviceToDevice,
                       mesh.backend().default_stream()));
  };
  const auto run = [&](const char* name, View out, const Expected& expected,
                       const std::function<void()>& ours, Index copied_floats = 0) {
    std::vector<Contender> contenders(1, Contender{"nccl", ours});
    float* const memory = spare.local().data();
    const Contender memcpy{"memcpy", [&] { copy(memory + copied_floats, memory, copied_floats); }, false};
    if (copied_floats > 0) contenders.insert(contenders.begin(), memcpy);
    compare(mesh, std::string("drop/") + name, out, expected, contenders);
  };

  const sw::TokenDraw draw;
  run("sample", index_bits.local(), sorted, [&] { sw::sample_kept_tokens(mesh, draw, length, indices); });
  run("sort", index_bits.local(), sorted, [&] {
    copy(index_bits.local().data(), unsorted.local().data(), indices.size());
    sw::token_sort(mesh, length, indices);
  });
  const Index moved = kept.local().size();
  run(
      "gather", result.local().slice(0, 0, batch * count),
      [&](Index i, Index j) { return value_at(i / count * length + drawn[i / count][i % count], j); },
      [&] { sw::gather_kept_tokens(mesh, tokens(all, length), first_layer, tokens(result, count)); }, moved);
  run(
      "scatter", result.local(),
      [&](Index i, Index j) { return place_of(i) < 0 ? std::bit_cast<float>(-1) : value_at(place_of(i), j); },
      [&] { sw::scatter_kept_tokens(mesh, tokens(kept, count), first_layer, tokens(result, length)); },
      moved);
  run(
      "gather_backward", result.local(),
      [&](Index i, Index j) { return value_at(i, j) + (place_of(i) < 0 ? 0 : value_at(place_of(i), j)); },
      [&] {
        sw::gather_kept_tokens_backward(mesh, tokens(all, length), tokens(kept, count), first_layer,
                                        tokens(result, length));
      },
      all.local().size() + moved * 3 / 2);

  Matrix mask = matrix(mesh, mask_batch * length, length);
  Matrix kept_mask = matrix(mesh, layers * mask_batch * count, count);
  const auto whole = sw::make_view(mask.local().data(), sw::Shape{mask_batch, 1, length, length});
  const auto picked = sw::make_view(kept_mask.local().data(), sw::Shape{layers, mask_batch, 1, count, count});
  run(
      "mask", kept_mask.local(),
      [&](Index i, Index j) {
        const Index sequence = i / count % mask_batch;
        const auto& row = drawn[i / count / mask_batch * batch + sequence];
        return value_at(sequence * length + row[i % count], row[j]);
      },
      [&] { sw::gather_kept_mask(mesh, whole, indices.slice(1, 0, mask_batch), picked); });
}

/// For as long as it lives.
std::shared_ptr<float> spare_memory() {
  float* memory = nullptr;
  ok(cudaMalloc(&memory, spare_bytes()));
  return {memory, cudaFree};
}

/// The GPUs for a rank each, as a power of two; 0 if there is only one.
int several_gpus() {
  if (testing::device_count() < 2)
    return std::puts("skipped the ranks on several GPUs: there is only one"), 0;
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::min(testing::device_count(), 8))));
}

void time_nccl() {
  testing::on_gpus(1, true, [](const GpuRank& own) {
    const Device mesh = sw::nccl::make_mesh(own.communicator, sw::Mesh{1}, {.stream = own.stream});
    kernels(mesh);
    token_dropping(mesh);
    experts(mesh, {"", "nccl", nullptr, spare_memory().get()});
  });
  if (!shapes_to_try.empty()) return print_best_shapes();
  const int ranks = several_gpus();
  if (ranks == 0) return;
  testing::on_gpus(ranks, true, [&](const GpuRank& own) {
    // NCCL starts a thread for each call on a non-blocking communicator, which small calls may feel.
    for (const bool blocking : {false, true}) {
      const sw::nccl::Config config{.stream = own.stream, .communicators = testing::nccl_config(blocking)};
      const Device mesh = sw::nccl::make_mesh(own.communicator, sw::Mesh{ranks}, config);
      for (const Index length : {side, sw::detail::greater(side / 32, 32)})
        collectives(mesh,
                    {sw::detail::text({blocking ? "blocking/" : "collective/", ranks, "/"}), "nccl", &own},
                    length);
    }
  });
}

/// At 64 MiB, 256 KiB and 4 KiB. On several GPUs, MoE is timed beside our own NCCL back end.
void time_peer() {
  testing::need_gpus(1);
  const sw::peer::Config config{.heap_bytes = 8 * side * side + (1 << 20)};
  const sw::Options options{.staging_bytes = 1};
  const auto workloads = [](const auto& mesh, const Setting& setting) {
    for (const Index length : std::set<Index>{side / 2, sw::detail::greater(side / 32, 32), 32})
      collectives(mesh, setting, length);
    experts(mesh, setting);
  };
  const auto spare = spare_memory();
  for (const int ranks : {2, 4, 8}) {
    const Setting setting{sw::detail::text({"one_gpu/", ranks, "/"}), "peer", nullptr, spare.get()};
    sw::peer::launch(
        sw::Mesh{ranks}, std::vector(static_cast<std::size_t>(ranks), 0),
        [&](const auto& mesh) { workloads(mesh, setting); }, config, options);
  }
  const int ranks = several_gpus();
  if (ranks == 0) return;
  std::vector<int> devices(static_cast<std::size_t>(ranks));
  std::iota(devices.begin(), devices.end(), 0);
  const ncclUniqueId id = testing::unique_id();
  const std::string prefix = sw::detail::text({"gpus/", ranks, "/"});
  sw::peer::launch(
      sw::Mesh{ranks}, devices,
      [&](const auto& mesh) {
        const GpuRank own(mesh.rank(), mesh.rank(), ranks, id, testing::nccl_config(true));
        workloads(mesh, {prefix, "peer", &own});
        const sw::nccl::Config blocking{.stream = own.stream, .communicators = testing::nccl_config(true)};
        experts(Device(sw::nccl::make_mesh(own.communicator, sw::Mesh{ranks}, blocking)), {prefix, "nccl"});
      },
      config, options);
}

}  // namespace

int main(int argc, char** argv) {
  bool of_peer = false;
  for (const std::string flag : std::span(argv + 1, argv + argc)) {
    if (flag == "--rehearse") {
      side = 160;
      repetitions = calls = 1;
    } else if (flag == "--tune" && !of_peer) {
      for (const int threads : {256, 128, 64})
        for (const int blocks : {0, 4, 8, 16, 32}) shapes_to_try.push_back({threads, blocks});
    } else if (flag == "--peer" && shapes_to_try.empty()) {
      of_peer = true;
    } else {
      return std::puts("usage: gpu_bench [--rehearse] [--tune | --peer]"), 2;
    }
  }
  of_peer ? time_peer() : time_nccl();
}
