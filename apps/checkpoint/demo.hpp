// SPDX-License-Identifier: MIT
// Reshards a checkpoint from FSDP to tensor parallelism, and checks every byte. demo.cpp runs it on threads,
// and demo_mpi.cpp under mpirun.
#pragma once

#include <charconv>
#include <chrono>
#include <cstdio>
#include <shardwright/shardwright.hpp>

#include "weights.hpp"

namespace checkpoint {

namespace sw = shardwright;
using sw::Replicate, sw::Shard, sw::Sharding;
using Grid = sw::DynMesh<2>;  // data-parallel, then tensor-parallel

/// Every tensor is moved as (rows, columns, bytes of an element), so one element type serves all dtypes.
using Shape = sw::DynShape<3>;
using Fsdp = Sharding<Shard<0>, Shard<0>>;

inline Shape shape_of(const TensorInfo& tensor) {
  std::int64_t columns = 1;
  for (std::size_t dim = 1; dim < tensor.shape.size(); ++dim) columns *= tensor.shape[dim];
  return {tensor.shape.empty() ? 1 : tensor.shape[0], columns, tensor.element_bytes};
}

enum class Split { none, rows, columns, qkv_rows, qkv_columns };

/// Megatron's layout. GPT-2 stores its matrices as (in, out), and most other models as (out, in).
inline Split split_of(const TensorInfo& tensor) {
  const auto named = [&](std::initializer_list<const char*> parts) {
    return std::ranges::any_of(parts,
                               [&](const char* part) { return tensor.name.find(part) != std::string::npos; });
  };
  const bool matrix = tensor.shape.size() == 2;
  if (!matrix && tensor.shape.size() != 1) return Split::none;
  if (named({"c_attn"})) return matrix ? Split::qkv_columns : Split::qkv_rows;
  if (named({"c_fc"})) return matrix ? Split::columns : Split::rows;
  if (named({"c_proj"})) return matrix ? Split::rows : Split::none;
  if (named({"o_proj", "out_proj", "down_proj", "output.dense", "fc2"}))
    return matrix ? Split::columns : Split::none;
  if (named({"wpe", "position"})) return Split::none;
  if (named({"q_proj", "k_proj", "v_proj", "query", "key", "value", "intermediate", "up_proj", "gate_proj",
             "fc1"}))
    return Split::rows;
  return matrix ? Split::rows : Split::none;
}

/// One rank's figures. They are summed over the mesh at the end.
struct Tally {
  std::int64_t received = 0;  // by the plan
  std::int64_t lacked = 0;    // wanted and not held: no plan can move less
  std::int64_t written = 0;
  std::int64_t loaded = 0;
  double seconds = 0;
};

template <class Device>
class Resharder {
 public:
  Resharder(const Device& mesh, const std::filesystem::path& path) : mesh_(mesh), weights_(path) {}

  Tally tally;

  /// Returns the layout's name.
  const char* reshard(const TensorInfo& tensor) {
    switch (split_of(tensor)) {
      case Split::rows: return reshard<Shard<0>>(tensor), "by rows";
      case Split::columns: return reshard<Shard<1>>(tensor), "by columns";
      case Split::qkv_rows: return reshard<Shard<0, sw::Strided<3>>>(tensor), "q, k and v each";
      case Split::qkv_columns: return reshard<Shard<1, sw::Strided<3>>>(tensor), "q, k and v each";
      default: return reshard<Replicate>(tensor), "replicated";
    }
  }

 private:
  template <class Placement>
  void reshard(const TensorInfo& tensor) {
    using Target = Sharding<Replicate, Placement>;
    const Shape shape = shape_of(tensor);
    auto x = sw::make_tensor<std::byte, Fsdp>(mesh_, shape);
    auto y = sw::make_tensor<std::byte, Target>(mesh_, shape);
    const std::int64_t row_bytes = shape.extent(1) * shape.extent(2);
    const std::int64_t held_rows = x.local().extent(0);
    const std::int64_t first_row = held_rows > 0 ? x.global_index(0, 0) : 0;
    weights_.read(tensor.offset + first_row * row_bytes, x.local().size(), x.local().data());
    tally.loaded += x.local().size();

    const auto plan = sw::make_plan<Fsdp, Target>(mesh_.grid(), shape);
    auto call = sw::prepare<std::byte>(mesh_, plan);
    sw::barrier(mesh_);
    const auto start = std::chrono::steady_clock::now();
    call(x.local(), y.local());
    tally.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    tally.received += plan.elements_received(mesh_.rank());
    tally.written += y.local().size();

    // Read what this rank should have now, and compare.
    if (y.local().size() == 0) return;
    const auto columns = sw::local_runs<Target>(mesh_.grid(), shape, mesh_.rank(), 1);
    std::vector<std::byte> row(static_cast<std::size_t>(row_bytes));
    for (std::int64_t i = 0; i < y.local().extent(0); ++i) {
      const std::int64_t global = y.global_index(0, i);
      if (global < first_row || global >= first_row + held_rows) tally.lacked += y.local().stride(0);
      for (const auto& [there, here] : columns) {
        const std::int64_t bytes = here.length * shape.extent(2);
        for (std::int64_t block = 0; block < here.count; ++block) {
          weights_.read(
              tensor.offset + global * row_bytes + (there.start + block * there.stride) * shape.extent(2),
              bytes, row.data());
          if (std::memcmp(&y.local()(i, here.start + block * here.stride, 0), row.data(),
                          static_cast<std::size_t>(bytes)) != 0)
            throw std::runtime_error("wrong bytes in row " + std::to_string(global) + " of " +
                                     printable(tensor.name));
        }
      }
    }
  }

  const Device& mesh_;
  Weights weights_;
};

inline double mib(std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

template <class Device>
void run_rank(const Device& mesh, const std::filesystem::path& path, const std::vector<TensorInfo>& tensors) {
  if (mesh.rank() == 0)
    std::printf("%s: from FSDP on %d ranks to %d-way tensor parallelism, mesh %dx%d\n",
                path.empty() ? "Generated weights of distilgpt2's shapes" : path.c_str(), mesh.size(),
                mesh.extent(1), mesh.extent(0), mesh.extent(1));
  Resharder<Device> resharder(mesh, path);
  std::size_t done = 0;
  for (const TensorInfo& tensor : tensors) {
    const char* layout = resharder.reshard(tensor);
    if (mesh.rank() != 0) continue;
    std::printf("[%3zu/%zu] %-44s %8.2f MiB  %s\n", ++done, tensors.size(), printable(tensor.name).c_str(),
                mib(tensor.bytes), layout);
    std::fflush(stdout);
  }
  Tally& tally = resharder.tally;
  std::int64_t sums[] = {tally.received, tally.lacked, tally.written, tally.loaded};
  sw::all_reduce(mesh, sw::make_view(sums, sw::Shape<4>{}));
  sw::all_reduce<sw::Max>(mesh, sw::make_view(&tally.seconds, sw::Shape<>{}));
  if (mesh.rank() != 0) return;
  std::printf("Every byte of %zu tensors is right on all %d ranks.\n", tensors.size(), mesh.size());
  std::printf("Loaded: %lld bytes, each by the one rank whose shard it is in.\n",
              static_cast<long long>(sums[3]));
  std::printf("Moved between ranks: %lld bytes (%.1f MiB). Lower bound: %lld bytes.\n",
              static_cast<long long>(sums[0]), mib(sums[0]), static_cast<long long>(sums[1]));
  std::printf("Speed: %.1f MiB of output in %.1f ms, %.1f GiB/s (reading and checking are not timed).\n",
              mib(sums[2]), 1e3 * tally.seconds, mib(sums[2]) / 1024 / tally.seconds);
}

/// `TP`, or `DPxTP`.
inline Grid parse_mesh(const std::string& text) {
  const auto number = [&](std::string_view digits) {
    int value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    if (error != std::errc{} || end != digits.end() || value < 1)
      throw std::invalid_argument("--mesh takes TP or DPxTP, such as 4 or 2x3, not " + printable(text));
    return value;
  };
  const std::size_t cross = text.find_first_of("xX,");
  if (cross == std::string::npos) return {1, number(text)};
  return {number(std::string_view(text).substr(0, cross)), number(std::string_view(text).substr(cross + 1))};
}

inline constexpr const char* usage =
    "usage: tools/demo [--mpi] [--mesh TP|DPxTP] [FILE.safetensors]\n"
    "Reshards a checkpoint from FSDP to tensor parallelism, and checks every byte. The mesh is 1x2 unless "
    "given.\n"
    "With no file, it uses generated weights of distilgpt2's shapes. With --mpi, each rank is a process.\n";

inline constexpr sw::Options patient{.timeout = std::chrono::minutes(10)};

/// The program's status. `launch(grid, body)` calls `body(mesh)` for each of this process's ranks.
template <class Launch>
int run_demo(int argc, char** argv, Grid grid, const Launch& launch) {
  std::filesystem::path path;
  try {
    for (int i = 1; i < argc; ++i) {
      const std::string word = argv[i];
      if (word == "--help" || word == "-h") return std::fputs(usage, stdout) < 0 ? 1 : 0;
      if (word == "--mesh") {
        grid = parse_mesh(i + 1 < argc ? argv[++i] : "");
      } else if (word.starts_with("--mesh=")) {
        grid = parse_mesh(word.substr(7));
      } else if (word.empty() || word.starts_with("-") || !path.empty()) {
        throw std::invalid_argument("unexpected argument " + printable(word));
      } else {
        path = word;
      }
    }
    const std::vector<TensorInfo> tensors = path.empty() ? distilgpt2_shapes() : read_header(path);
    launch(grid, [&](const auto& mesh) { run_rank(mesh, path, tensors); });
    return 0;
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "demo: %s\n%s", error.what(), usage);
    return 2;
  } catch (const sw::Error& error) {
    std::fprintf(stderr, "demo: %s\n", error.what());
    return 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "demo: %s%s%s\n", path.c_str(), path.empty() ? "" : ": ", error.what());
    return 1;
  }
}

}  // namespace checkpoint
