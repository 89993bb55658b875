// SPDX-License-Identifier: MIT
// The GPU kernels beside cudaMemcpyAsync, and the collectives beside hand-written NCCL: `gpu_bench
// [--rehearse] [--tune]`. A rehearsal is small enough for the emulator. It checks results; its times mean
// nothing. With --tune it times the kernels in each launch shape, and prints the best as a `Tuning`.
#include <bit>
#include <functional>
#include <map>
#include <random>
#include <shardwright/moe.hpp>
#include <shardwright/token_drop.hpp>

#include "measure.hpp"
#include "support/gpu_ranks.cuh"
#include "support/reference_draw.hpp"

namespace {

namespace sw = shardwright;
using sw::detail::Index;
using testing::GpuRank, testing::ok;
using Device = sw::nccl::DeviceMesh<sw::DynMesh<1>>;
using Matrix = sw::LocalTensor<float, 2, Device>;
using View = sw::View<float, 2>;

Index side = 8192;  // 256 MiB of floats, well past any GPU's cache
int repetitions = 21;
int calls = 10;  // between two events

using sw::detail::cuda::LaunchShape, sw::detail::cuda::Tuning;
std::vector<LaunchShape> shapes_to_try;

/// A member of Tuning, the workloads that it decides, and for each shape the sum of their times' logarithms.
struct Tuned {
  using Member = LaunchShape Tuning::*;
  const char* name;
  Member shape;
  std::vector<std::string> workloads;
  std::map<std::size_t, double> log_seconds = {};
};
Tuned tuned[] = {{"copy",
                  &Tuning::copy,
                  {"kernel/dense", "kernel/columns", "kernel/misaligned", "kernel/narrow", "kernel/pad"}},
                 {"transpose", &Tuning::transpose, {"kernel/transpose", "kernel/transpose_half"}},
                 {"sum", &Tuning::sum, {"kernel/sum", "kernel/sum_misaligned", "kernel/sum_bfloat16"}},
                 {"copy_rows", &Tuning::copy_rows, {"drop/gather", "drop/scatter", "moe/dispatch"}},
                 {"sum_rows", &Tuning::sum_rows, {"drop/gather_backward", "moe/combine"}},
                 {"mask", &Tuning::mask, {"drop/mask"}}};

float value_at(Index row, Index column) { return static_cast<float>((row * 31 + column) % 4093); }
using Expected = std::function<float(Index, Index)>;

Matrix matrix(const Device& mesh, Index rows, Index columns, const Expected& value = value_at) {
  std::vector<float> host;
  for (Index i = 0; i < rows * columns; ++i) host.push_back(value(i / columns, i % columns));
  Matrix made(mesh, {rows, columns}, false);
  mesh.backend().upload(reinterpret_cast<std::byte*>(made.local().data()),
                        reinterpret_cast<std::byte*>(host.data()), rows * columns * 4);
  return made;
}

struct Contender {
  const char* name;
  std::function<void()> enqueue;
  bool checked = true;
};

/// Checks what each contender leaves in `out`, and then times them in turns, between events.
std::vector<std::vector<double>> measure(const Device& mesh, const std::string& workload, View out,
                                         const Expected& expected, const std::vector<Contender>& contenders) {
  cudaStream_t stream = mesh.backend().default_stream();
  std::vector<float> host(static_cast<std::size_t>(out.size()));
  for (const Contender& contender : contenders) {
    ok(cudaMemsetAsync(out.data(), 0xff, host.size() * 4, stream));
    contender.enqueue();
    mesh.backend().download(reinterpret_cast<std::byte*>(host.data()),
                            reinterpret_cast<std::byte*>(out.data()), out.size() * 4);
    for (Index i = 0; contender.checked && i < out.size(); ++i)
      if (std::bit_cast<int>(host[static_cast<std::size_t>(i)]) !=
          std::bit_cast<int>(expected(i / out.extent(1), i % out.extent(1))))
        throw std::runtime_error("wrong result: " + workload + ", " + contender.name);
  }
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) ok(cudaEventCreate(&event));
  std::vector<std::vector<double>> seconds(contenders.size());
  for (int repetition = 0; repetition < repetitions; ++repetition) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      contenders[i].enqueue();  // brings the ranks together, off the clock
      ok(cudaEventRecord(events[0], stream));
      for (int call = 0; call < calls; ++call) contenders[i].enqueue();
      ok(cudaEventRecord(events[1], stream));
      sw::nccl::synchronize(mesh);
      float milliseconds = 0;
      ok(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
      seconds[i].push_back(milliseconds / 1e3 / calls);
    }
  }
  for (cudaEvent_t event : events) ok(cudaEventDestroy(event));
  return seconds;
}

void tune(const Device& mesh, Tuned& member, const std::string& workload, View out, const Expected& expected,
          const Contender& ours) {
  LaunchShape& in_use = mesh.backend().connection()->processor.tuning.*member.shape;
  std::vector<Contender> contenders;
  for (const LaunchShape& shape : shapes_to_try)
    contenders.push_back({ours.name, [&] {
                            in_use = shape;
                            ours.enqueue();
                          }});
  auto seconds = measure(mesh, workload, out, expected, contenders);
  for (std::size_t i = 0; i < seconds.size(); ++i) {
    const auto [threads, blocks] = shapes_to_try[i];
    bench::report(workload, "shape", sw::detail::text({threads, " threads, ", blocks, " blocks"}),
                  seconds[i]);
    std::ranges::sort(seconds[i]);
    member.log_seconds[i] += std::log(seconds[i][seconds[i].size() / 2]);
  }
}

void print_best_shapes() {
  std::puts("best shapes, for Tuning in include/shardwright/kernels/cuda/launch.cuh:");
  for (const Tuned& member : tuned) {
    const auto best =
        std::ranges::min_element(member.log_seconds, {}, [](const auto& sum) { return sum.second; });
    const auto [threads, blocks] = shapes_to_try[best->first];
    std::printf("  LaunchShape %s = {%d, %d};\n", member.name, threads, blocks);
  }
}

void compare(const Device& mesh, const std::string& workload, View out, const Expected& expected,
             const std::vector<Contender>& contenders) {
  if (!shapes_to_try.empty()) {
    const auto ours = std::ranges::find_if(contenders, &Contender::checked);
    ours->enqueue();  // later workloads may need its result
    for (Tuned& member : tuned)
      if (std::ranges::count(member.workloads, workload) > 0)
        tune(mesh, member, workload, out, expected, *ours);
    return;
  }
  const auto seconds = measure(mesh, workload, out, expected, contenders);
  for (std::size_t i = 0; mesh.rank() == 0 && i < contenders.size(); ++i)
    bench::report(workload, contenders[i].name, "", seconds[i]);
}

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

/// gpu_torch_peer.py has the same workloads. Token t chooses the experts of group t % 8, so each expert's
/// rows are every eighth token. memcpy moves as many bytes, read and written together.
void experts(const Device& mesh) {
  constexpr int top_k = 8, groups = 8;
  const Index tokens = side / 2, hidden = side / 4, each = tokens / groups;
  auto router =
      sw::moe::prepare_router(mesh, {groups * top_k, top_k, tokens, hidden * 4, sw::moe::Keep::all, 0, true});
  Matrix id_bits = matrix(mesh, tokens, top_k, [](Index token, Index slot) {
    return std::bit_cast<float>(static_cast<int>(token % groups * top_k + slot));
  });
  const auto ids =
      sw::make_view(reinterpret_cast<const int*>(id_bits.local().data()), sw::Shape{tokens, top_k});
  Matrix weights = matrix(mesh, tokens, top_k, [](Index, Index) { return 1.0F / top_k; });
  Matrix x = matrix(mesh, tokens, hidden);
  Matrix y = matrix(mesh, tokens, hidden);
  Matrix rows = matrix(mesh, tokens * top_k, hidden);
  Matrix spare = matrix(mesh, tokens * (top_k + 1), hidden);
  const Index half = spare.local().size() / 2;
  const Contender memcpy{"memcpy",
                         [&] {
                           ok(cudaMemcpyAsync(spare.local().data() + half, spare.local().data(),
                                              static_cast<std::size_t>(half * 4), cudaMemcpyDeviceToDevice,
                                              mesh.backend().default_stream()));
                         },
                         false};
  const Expected dispatched = [&](Index row, Index column) {
    return value_at(row % each * groups + row / each / top_k, column);
  };
  compare(mesh, "moe/route_and_dispatch", rows.local(), dispatched,
          {{"nccl", [&] { router.dispatch(x.local(), ids, rows.local()); }}});
  compare(mesh, "moe/dispatch", rows.local(), dispatched,
          {memcpy, {"nccl", [&] { router.dispatch(x.local(), rows.local()); }}});
  compare(mesh, "moe/combine", y.local(), value_at,
          {memcpy, {"nccl", [&] { router.combine(rows.local(), weights.local(), y.local()); }}});
}

/// The hand-written packing for Shard<0> -> Shard<1>: part p of every row goes to slot p.
__global__ void pack_columns(const float4* in, float4* slots, Index rows, Index part, Index parts) {
  const Index i = Index{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < rows * part * parts)
    slots[i] = in[i / part % rows * part * parts + i / (rows * part) * part + i % part];
}

/// On square matrices of about `length` floats a side.
void collectives(const Device& mesh, const GpuRank& own, Index length, const char* variant) {
  const int n = mesh.size();
  const Index part = length / n / 4 * 4;
  const Index all = part * n;
  const Index first = part * mesh.rank();
  const auto count = static_cast<std::size_t>(part * all);
  Matrix rows = matrix(mesh, part, all, [&](Index i, Index j) { return value_at(first + i, j); });
  Matrix terms = matrix(mesh, all, all);
  Matrix whole = matrix(mesh, all, all);
  Matrix summed = matrix(mesh, part, all);
  Matrix columns = matrix(mesh, all, part);
  const auto total = [&](Index i, Index j) { return static_cast<float>(n) * value_at(i, j); };
  const auto run = [&](const char* name, auto call, Matrix& in, Matrix& out, const Expected& expected,
                       const auto& by_hand) {
    compare(mesh, sw::detail::text({"collective/", n, "/", name, "/", all * all / 256, "KiB", variant}),
            out.local(), expected,
            {{"nccl", [&] { call(in.local(), out.local()); }},
             {"by_hand", [&] { ok(by_hand(in.local().data(), out.local().data())); }}});
  };
  const sw::Shape shape{all, all};
  run("all_gather", sw::prepare_all_gather<float, 0>(mesh, shape), rows, whole, value_at,
      [&](float* in, float* out) {
        return ncclAllGather(in, out, count, ncclFloat, own.communicator, own.stream);
      });
  run("all_reduce", sw::prepare_all_reduce<float>(mesh, shape), terms, whole, total,
      [&](float* in, float* out) {
        return ncclAllReduce(in, out, count * n, ncclFloat, ncclSum, own.communicator, own.stream);
      });
  run(
      "reduce_scatter", sw::prepare_reduce_scatter<float, 0>(mesh, shape), terms, summed,
      [&](Index i, Index j) { return total(first + i, j); },
      [&](float* in, float* out) {
        return ncclReduceScatter(in, out, count, ncclFloat, ncclSum, own.communicator, own.stream);
      });
  run("broadcast", sw::prepare_mesh_broadcast<float>(mesh, shape), terms, whole, value_at,
      [&](float* in, float* out) {
        return ncclBroadcast(in, out, count * n, ncclFloat, 0, own.communicator, own.stream);
      });
  run(
      "rows_to_columns", sw::prepare_shard_dim_alltoall<float, 0, 1>(mesh, shape), rows, columns,
      [&](Index i, Index j) { return value_at(i, first + j); },
      [&](float* in, float* out) {
        float* slots = summed.local().data();
        pack_columns<<<static_cast<unsigned>(count / 4 / 256 + 1), 256, 0, own.stream>>>(
            reinterpret_cast<float4*>(in), reinterpret_cast<float4*>(slots), part, part / 4, n);
        return ncclAlltoAll(slots, out, count / n, ncclFloat, own.communicator, own.stream);
      });
}

}  // namespace

int main(int argc, char** argv) {
  for (const std::string flag : std::span(argv + 1, argv + argc)) {
    if (flag == "--rehearse") {
      side = 160;
      repetitions = calls = 1;
    } else if (flag == "--tune") {
      for (const int threads : {256, 128, 64})
        for (const int blocks : {0, 4, 8, 16, 32}) shapes_to_try.push_back({threads, blocks});
    } else {
      return std::puts("usage: gpu_bench [--rehearse] [--tune]"), 2;
    }
  }
  testing::on_gpus(1, true, [](const GpuRank& own) {
    const Device mesh = sw::nccl::make_mesh(own.communicator, sw::Mesh{1}, {.stream = own.stream});
    kernels(mesh);
    token_dropping(mesh);
    experts(mesh);
  });
  if (!shapes_to_try.empty()) return print_best_shapes(), 0;
  const int ranks = std::min(testing::device_count(), 8);
  if (ranks < 2) return std::puts("skipped the collectives: timing them takes two GPUs or more"), 0;
  testing::on_gpus(ranks, true, [&](const GpuRank& own) {
    // NCCL starts a thread for each call on a non-blocking communicator, which small calls may feel.
    for (const bool blocking : {false, true}) {
      const sw::nccl::Config config{.stream = own.stream, .communicators = testing::nccl_config(blocking)};
      const Device mesh = sw::nccl::make_mesh(own.communicator, sw::Mesh{ranks}, config);
      for (const Index length : {side, sw::detail::greater(side / 32, 32)})
        collectives(mesh, own, length, blocking ? "/blocking" : "");
    }
  });
}
