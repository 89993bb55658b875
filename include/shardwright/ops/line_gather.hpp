// SPDX-License-Identifier: MIT
// How ops learn a few numbers of every rank's.
#pragma once

#include <vector>

#include "shardwright/ops/collectives.hpp"

namespace shardwright::detail {

template <class BackendType, class T>
void upload_all(const BackendType& backend, T* to, const std::vector<T>& from) {
  if (!from.empty())
    backend.upload(reinterpret_cast<std::byte*>(to), reinterpret_cast<const std::byte*>(from.data()),
                   std::ssize(from) * Index{sizeof(T)});
}

/// An all-gather, in place, of one line of an array from each rank.
template <class T, class Device>
class LineGather {
 public:
  LineGather() = default;
  LineGather(const Device& mesh, const Signature& name, Index line)
      : line_(line), me_(mesh.rank()), ranks_(mesh.size()) {
    Pattern pattern = all_gather_pattern(0);
    pattern.signature = name;
    const Options options = one_shot(mesh.options());
    if (ranks_ > 1) call_ = prepare_pattern<T, 1>(mesh, pattern, make_dims(line * ranks_), &options);
  }

  void operator()(T* lines, const Resources<typename Device::Backend::Stream>& with) {
    const View<T, 1> all(lines, DynShape<1>(line_ * ranks_));
    if (ranks_ > 1) call_(all.slice(0, me_ * line_, line_), all, with);
  }

  typename Collective<T, 1, Device>::Request start(T* lines,
                                                   const Resources<typename Device::Backend::Stream>& with) {
    const View<T, 1> all(lines, DynShape<1>(line_ * ranks_));
    if (ranks_ == 1) return {};
    return call_.start(all.slice(0, me_ * line_, line_), all, with);
  }

 private:
  Collective<T, 1, Device> call_;
  Index line_ = 0;
  int me_ = 0;
  int ranks_ = 1;
};

/// With peer kernels, for each rank and each value of this rank's line: stores it in that rank's array.
template <class T>
struct ShareLine {
  T* lines;
  Index line;
  int me;

  SHARDWRIGHT_HOST_DEVICE void operator()([[maybe_unused]] Index item, Fault*) const {
#if defined(__CUDA_ARCH__)
    const auto rank = static_cast<int>(item / line);
    const Index place = me * line + item - rank * line;
    if (rank == me || peer_addresses().of(rank, 0) == 0) return;
    reinterpret_cast<T*>(peer_addresses().of(rank, 0))[place] = lines[place];
#endif
  }
};

/// A LineGather that follows the tasks that make the line. With peer kernels, all of that is one launch.
template <class T, class Device>
class FusedLineGather {
  using Backend = typename Device::Backend;

 public:
  FusedLineGather(const Device& mesh, const Signature& name, Index line) : line_(line) {
    if (!mesh.backend().uses_peer_kernels()) {
      gather_ = {mesh, name, line};
    } else if constexpr (Backend::has_peer_kernels) {
      Schedule barrier({mesh.rank()}, nullptr);
      barrier.only_relays_scratch = true;
      add_barrier(barrier, mesh.size());
      call_ = std::make_unique<Call<Backend>>(mesh.backend(), mesh.options(),
                                              name.of(element_type<T>, make_dims(line)), std::move(barrier));
    }
  }

  /// `lines` are from the back end's `allocate`. Unless it `gathers`, it only does the tasks.
  void operator()(const Worker<Backend>& worker, bool gathers, T* lines, Progress* progress,
                  const auto&... tasks) {
    if constexpr (Backend::has_peer_kernels) {
      const bool fuses = gathers && call_ != nullptr;
      const ShareLine<T> share{lines, line_, worker.backend.rank()};
      auto all = sequence_of(tasks..., EachItem{fuses ? line_ * worker.backend.size() : 0, share});
      if (fuses) {
        call_->take(worker.resources());
        return call_->start_task(reinterpret_cast<std::byte*>(lines),
                                 OneLaunch<decltype(all)>{progress, all});
      }
      worker.fuse(progress, all);
    } else {
      worker.fuse(progress, tasks...);
    }
    if (gathers) gather_(lines, worker.resources());
  }

  /// After tasks that did not gather. @pre There are no peer kernels.
  auto start(const Worker<Backend>& worker, T* lines) { return gather_.start(lines, worker.resources()); }

 private:
  Index line_;
  LineGather<T, Device> gather_;
  std::unique_ptr<Call<Backend>> call_;
};

/// Every rank's `line`, end to end, on the host. @pre They are equally long, and not empty.
template <class Device, class T>
std::vector<T> gather_lines(const Device& mesh, const Signature& name, const std::vector<T>& line,
                            const ResourcesOf<Device>& with = {}) {
  std::vector<T> all(line.size() * static_cast<std::size_t>(mesh.size()));
  const Index bytes = std::ssize(all) * Index{sizeof(T)};
  Refusal refusal(mesh.backend());
  const Worker worker(mesh.backend(), name.name(), with, mesh.options().timeout);
  const auto memory = mesh.backend().allocate(bytes, alignof(T), false);
  auto* const lines = reinterpret_cast<T*>(memory.data());
  upload_all(mesh.backend(), lines + mesh.rank() * std::ssize(line), line);
  LineGather<T, Device> gather(mesh, name, std::ssize(line));
  refusal.dismiss();
  gather(lines, worker.resources());
  worker.download(all.data(), lines, std::ssize(all));
  return all;
}

}  // namespace shardwright::detail
