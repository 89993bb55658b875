// SPDX-License-Identifier: MIT
// How gpu_bench checks and times a workload, and tries launch shapes on it.
#pragma once

#include <bit>
#include <functional>
#include <map>

#include "measure.hpp"
#include "support/gpu_ranks.cuh"

namespace gpu_bench {

namespace sw = shardwright;
using sw::detail::Index;
using testing::GpuRank, testing::ok;
using View = sw::View<float, 2>;

inline Index side = 8192;  // 256 MiB of floats, well past any GPU's cache
inline int repetitions = 21;
inline int calls = 10;  // between two events

inline float value_at(Index row, Index column) { return static_cast<float>((row * 31 + column) % 4093); }
using Expected = std::function<float(Index, Index)>;

template <class Device>
sw::LocalTensor<float, 2, Device> matrix(const Device& mesh, Index rows, Index columns,
                                         const Expected& value = value_at) {
  std::vector<float> host;
  for (Index i = 0; i < rows * columns; ++i) host.push_back(value(i / columns, i % columns));
  sw::LocalTensor<float, 2, Device> made(mesh, {rows, columns}, false);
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
std::vector<std::vector<double>> measure(const auto& mesh, const std::string& workload, View out,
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
      testing::synchronize(mesh, stream);
      float milliseconds = 0;
      ok(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
      seconds[i].push_back(milliseconds / 1e3 / calls);
    }
  }
  for (cudaEvent_t event : events) ok(cudaEventDestroy(event));
  return seconds;
}

using sw::detail::cuda::LaunchShape, sw::detail::cuda::Tuning;
inline std::vector<LaunchShape> shapes_to_try;

/// A member of Tuning, the workloads that it decides, and for each shape the sum of their times' logarithms.
struct Tuned {
  using Member = LaunchShape Tuning::*;
  const char* name;
  Member shape;
  std::vector<std::string> workloads;
  std::map<std::size_t, double> log_seconds = {};
};
inline Tuned tuned[] = {
    {"copy",
     &Tuning::copy,
     {"kernel/dense", "kernel/columns", "kernel/misaligned", "kernel/narrow", "kernel/pad"}},
    {"transpose", &Tuning::transpose, {"kernel/transpose", "kernel/transpose_half"}},
    {"sum", &Tuning::sum, {"kernel/sum", "kernel/sum_misaligned", "kernel/sum_bfloat16"}},
    {"copy_rows", &Tuning::copy_rows, {"drop/gather", "drop/scatter", "moe/dispatch"}},
    {"sum_rows", &Tuning::sum_rows, {"drop/gather_backward", "moe/combine"}},
    {"mask", &Tuning::mask, {"drop/mask"}}};

void tune(const auto& mesh, Tuned& member, const std::string& workload, View out, const Expected& expected,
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

inline void print_best_shapes() {
  std::puts("best shapes, for Tuning in include/shardwright/kernels/cuda/launch.cuh:");
  for (const Tuned& member : tuned) {
    const auto best =
        std::ranges::min_element(member.log_seconds, {}, [](const auto& sum) { return sum.second; });
    const auto [threads, blocks] = shapes_to_try[best->first];
    std::printf("  LaunchShape %s = {%d, %d};\n", member.name, threads, blocks);
  }
}

void compare(const auto& mesh, const std::string& workload, View out, const Expected& expected,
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

}  // namespace gpu_bench
