// SPDX-License-Identifier: MIT
// Moving many tensors at once, each between two meshes of one group.
#pragma once

#include "shardwright/ops/reshard/prepare.hpp"

namespace shardwright {

/// A prepared list of moves. Movable, and empty when default-constructed; it keeps its group's connection
/// alive.
template <class Device, class... Reductions>
class Reshard {
 public:
  Reshard() = default;
  /// Collective.
  Reshard(const Device& group, const ReshardList& list, const ReshardConfig& config = {}) {
    state_ = detail::with_memory_limit([&] {
      detail::reshard::Preparation preparation(group, list, config);
      for (std::size_t i = 0; i < preparation.entries.size(); ++i)
        detail::reshard::choose_kernels<Reductions...>(preparation.entries[i], *preparation.names[i]);
      return preparation.plan();
    });
  }
  Reshard(Reshard&&) noexcept = default;
  Reshard& operator=(Reshard&&) noexcept = default;

  std::int64_t workspace_bytes() const { return detail::prepared_state(state_).workspace_bytes; }
  /// What all ranks together send to other hosts in one call, without padding.
  std::int64_t bytes_between_hosts() const { return detail::prepared_state(state_).bytes_between_hosts; }

  /// Collective over the whole group, and allocates nothing. On a host back end the outputs are complete on
  /// return; on a GPU, when the stream has passed the call.
  /// @throws ShapeError, UsageError that name the tensor, before any rank writes any output.
  void operator()(detail::reshard::Views inputs, detail::reshard::Views outputs,
                  const Resources<typename Device::Backend::Stream>& with = {}) {
    detail::prepared_state(state_).check(inputs, outputs, with);
    state_->template run<detail::reshard::Kernels<Reductions...>>();
  }

 private:
  std::shared_ptr<detail::reshard::ListCall<typename Device::Backend>> state_;
};

/// Plans all the moves of `list` among the ranks of `group`, whose own shape does not matter. `Reductions`
/// are a `Reduce<T, Op>` for each kind of Partial source. Collective.
/// @throws MismatchError on every rank if their lists or configs differ. The group goes on.
template <class... Reductions, class Device>
Reshard<Device, Reductions...> prepare_reshard(const Device& group, const ReshardList& list,
                                               const ReshardConfig& config = {}) {
  return {group, list, config};
}

}  // namespace shardwright
