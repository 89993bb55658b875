// SPDX-License-Identifier: MIT
// The barrier.
#pragma once

#include "shardwright/ops/prepared.hpp"
#include "shardwright/plan/exchange.hpp"

namespace shardwright {

/// A prepared barrier: no rank's call completes before every rank has started its own. See `Redistribution`
/// for lifetimes. Its few bytes of workspace are always its own.
template <class Device>
class Barrier {
  using Backend = typename Device::Backend;
  using With = Resources<typename Backend::Stream>;
  using A = detail::Arithmetic<char>;

 public:
  using Request = detail::Request<Backend, A>;

  Barrier() = default;
  explicit Barrier(const Device& mesh) {
    detail::Schedule schedule({mesh.rank(), 0, mesh.size() == 1, true}, nullptr);
    detail::add_barrier(schedule, mesh.size());
    call_ = std::make_shared<detail::Call<Backend>>(mesh.backend(), detail::one_shot(mesh.options()),
                                                    "barrier", std::move(schedule));
  }
  Barrier(Barrier&&) noexcept = default;
  Barrier& operator=(Barrier&&) noexcept = default;

  void operator()(const With& with = {}) {
    take(with);
    call_->template run<A>();
  }

  Request start(const With& with = {}) {
    take(with);
    return Request(call_);
  }

 private:
  void take(With with) const {
    auto& call = detail::prepared_state(call_);
    detail::Refusal refusal(call.backend);
    with.workspace = {};
    call.take(with);
    if (!call.is_bound()) call.bind();
    refusal.dismiss();
  }

  std::shared_ptr<detail::Call<Backend>> call_;
};

template <class Device>
Barrier<Device> prepare_barrier(const Device& mesh) {
  return Barrier<Device>(mesh);
}

template <class Device>
void barrier(const Device& mesh, const detail::ResourcesOf<Device>& with = {}) {
  prepare_barrier(mesh).start(with).wait();
}

}  // namespace shardwright
