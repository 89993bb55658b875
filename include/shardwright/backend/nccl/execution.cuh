// SPDX-License-Identifier: MIT
// One call on an NCCL mesh: by peer kernels if its group uses them, and else by the staged executor.
#pragma once

#include <optional>

#include "shardwright/backend/peer/execution.cuh"
#include "shardwright/exec/staged/executor.hpp"

namespace shardwright::detail::nccl {

template <class BackendType>
class Execution {
 public:
  Execution(const BackendType& backend, const Options& options) {
    backend.uses_peer_kernels() ? void(direct_.emplace(backend, options))
                                : void(staged_.emplace(backend, options));
  }

  void load(const Schedule& schedule) { direct_ ? direct_->load(schedule) : staged_->load(schedule); }
  void unload() { direct_ ? direct_->unload() : staged_->unload(); }
  void set_timeout(Timeout limit) { direct_ ? direct_->set_timeout(limit) : staged_->set_timeout(limit); }
  Index workspace_bytes(Index later_elements) {
    return direct_ ? direct_->workspace_bytes(later_elements) : staged_->workspace_bytes(later_elements);
  }

  template <class A>
  void start(const Signature& signature, const Arguments& arguments, cudaStream_t stream) {
    direct_ ? direct_->template start<A>(signature, arguments, stream)
            : staged_->template start<A>(signature, arguments, stream);
  }
  void start_task(const Signature& signature, std::byte* shared, const auto& task, cudaStream_t stream) {
    direct_->start_task(signature, shared, task, stream);
  }
  template <class A>
  void wait() {
    direct_ ? direct_->template wait<A>() : staged_->template wait<A>();
  }
  template <class A>
  bool test() {
    return direct_ ? direct_->template test<A>() : staged_->template test<A>();
  }
  template <class A>
  void order(cudaStream_t stream) {
    direct_ ? direct_->template order<A>(stream) : staged_->template order<A>(stream);
  }
  template <class A>
  void drop(bool unwinding) noexcept {
    direct_ ? direct_->template drop<A>(unwinding) : staged_->template drop<A>(unwinding);
  }

 private:
  std::optional<peer::Execution<BackendType>> direct_;
  std::optional<StagedExecution<BackendType>> staged_;
};

}  // namespace shardwright::detail::nccl
