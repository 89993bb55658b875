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
  explicit Barrier(const Device& mesh)
      : call_(std::make_shared<detail::Call<Backend>>(
            mesh.backend(), detail::with_own_workspace(mesh).options(), detail::Signature{"barrier", {}},
            detail::barrier_schedule(mesh.rank(), mesh.size()), detail::Capacity{})) {}
  Barrier(Barrier&&) noexcept = default;
  Barrier& operator=(Barrier&&) noexcept = default;

  void operator()(const With& with = {}) {
    const detail::Arguments arguments = check();
    call_->template run<A>(arguments, with);
  }

  Request start(const With& with = {}) {
    const detail::Arguments arguments = check();
    call_->template start<A>(arguments, with);
    return Request(call_);
  }

 private:
  detail::Arguments check() const {
    const auto& call = detail::prepared_state(call_);
    const detail::Buffer none{nullptr, {1}, {1}};
    return detail::or_refuse(call.backend, [&] {
      call.check_idle();
      return detail::Arguments{{none, none}, call.workspace.data()};
    });
  }

  std::shared_ptr<detail::Call<Backend>> call_;
};

template <class Device>
Barrier<Device> prepare_barrier(const Device& mesh) {
  return Barrier<Device>(mesh);
}

template <class Device>
void barrier(const Device& mesh) {
  prepare_barrier(mesh).start().wait();
}

}  // namespace shardwright
