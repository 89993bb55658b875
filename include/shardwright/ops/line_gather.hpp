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

 private:
  Collective<T, 1, Device> call_;
  Index line_ = 0;
  int me_ = 0;
  int ranks_ = 1;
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
