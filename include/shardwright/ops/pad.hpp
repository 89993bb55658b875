// SPDX-License-Identifier: MIT
// Padding and its removal. None of this is collective; a mesh only says whose memory it is.
#pragma once

#include <vector>

#include "shardwright/ops/collectives.hpp"
#include "shardwright/ops/tensor.hpp"

namespace shardwright {
namespace detail {

/// Copies `from` to the start of `into`, and zeroes the rest along `dim`, in one launch.
template <class T, class BackendType>
void launch_box(const Worker<BackendType>& worker, const Buffer& from, const Buffer& into, int dim = 0) {
  const Box kept = Box::whole(from.extents);
  const Box padding = kept.with(dim, interval(from.extents[dim], into.extents[dim] - from.extents[dim]));
  Operand operands[] = {operand_of(from, kept, sizeof(T)), operand_of(into, kept, sizeof(T)),
                        operand_of(into, padding, sizeof(T))};
  Job jobs[] = {job_of(kept, sizeof(T), Combine::copy), job_of(padding, sizeof(T), Combine::zero)};
  jobs[0].sources = jobs[0].targets = jobs[1].targets = 1;
  jobs[1].first_operand = 2;
  const std::span<Job> needed(jobs + (kept.size() > 0 ? 0 : 1), jobs + (padding.size() > 0 ? 2 : 1));
  for (Job& job : needed) simplify(job, operands + job.first_operand);
  if (!needed.empty()) worker.backend.template launch<Arithmetic<T>>({needed, operands}, worker.stream);
}

}  // namespace detail

/// Copies `in` to the start of `out` along `Dim`, and zeroes the rest. It allocates nothing.
template <int Dim, class Device, class T, int Dims>
void pad_tensor(const Device& mesh, detail::Input<T, Dims> in, View<T, Dims> out,
                const detail::ResourcesOf<Device>& with = {}) {
  using namespace detail;
  is_element<T>();
  constexpr int dim = checked_dim<Dim, Dims>();
  const Buffer from = buffer_of(in);
  const Buffer into = buffer_of(out);
  const Worker call(mesh.backend(), "pad_tensor", with);
  if (into.extents[dim] < from.extents[dim] || into.extents.with(dim, from.extents[dim]) != from.extents)
    call.template refuse<ShapeError>({"the output has shape ", into.extents,
                                      ", but may differ from the input's ", from.extents,
                                      " only by being longer along dimension ", dim, "."});
  call.check_memory({{"input", in}}, {{"output", out}});
  launch_box<T>(call, from, into, dim);
}

/// `in` with `amount` zeros appended along `Dim`, in new memory.
template <int Dim, class Device, class T, int Dims>
LocalTensor<std::remove_const_t<T>, Dims, Device> pad_tensor(const Device& mesh, View<T, Dims> in,
                                                             std::int64_t amount,
                                                             const detail::ResourcesOf<Device>& with = {}) {
  constexpr int dim = detail::checked_dim<Dim, Dims>();
  if (amount < 0)
    detail::fail<ShapeError>(
        {"pad_tensor: the amount is ", amount, ", but must be 0 or more. To trim, use unpad_tensor."});
  const detail::Dims shape =
      detail::dims_of(in).with(dim, in.extent(dim) + detail::lesser(amount, INT64_MAX - in.extent(dim)));
  LocalTensor<std::remove_const_t<T>, Dims, Device> padded(mesh, DynShape<Dims>(shape), false);
  pad_tensor<Dim>(mesh, in, padded.local(), with);
  return padded;
}

/// A view of `in` without its last `amount` indices along `Dim`.
template <int Dim, class T, int Dims>
constexpr View<T, Dims> unpad_tensor(View<T, Dims> in, std::int64_t amount) {
  constexpr int dim = detail::checked_dim<Dim, Dims>();
  if (amount < 0 || amount > in.extent(dim))
    detail::fail<ShapeError>({"unpad_tensor: cannot take ", amount, " from dimension ", dim, " of shape ",
                              detail::dims_of(in), "."});
  return in.slice(dim, 0, in.extent(dim) - amount);
}

/// Appends `count` views that are shaped like the first shard but empty along `Dim`.
template <int Dim, class T, int Dims>
constexpr std::vector<View<T, Dims>> fill_empty_tensor_to_shards(std::vector<View<T, Dims>> shards,
                                                                 int count) {
  if (count < 0 || (count > 0 && shards.empty()))
    detail::fail<ShapeError>({"fill_empty_tensor_to_shards: cannot add ", count, " shards to a list of ",
                              shards.size(),
                              ". It takes a count of 0 or more, and a first shard to take the shape from."});
  for (int i = 0; i < count; ++i) shards.push_back(shards[0].slice(detail::checked_dim<Dim, Dims>(), 0, 0));
  return shards;
}

}  // namespace shardwright
