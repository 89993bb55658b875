// SPDX-License-Identifier: MIT
// One of prepared_calls.hpp's calls, ready to be run.
#pragma once

#include "support/prepared_calls.hpp"

namespace testing {

using Workspace = std::span<std::byte>;

/// A prepared call with memory for its operands. Each has room for a workspace on either side.
class Trial {
 public:
  using Operand = PreparedCall::Operand;

  PreparedCall call;
  std::vector<float*> pointers;

  Trial(const Line& mesh, const CallKind& kind)
      : call(kind.prepare(mesh)),
        mesh_(mesh),
        margin_(call.workspace_bytes / 16 * 4 + 8),
        scratch_(filled(mesh, sw::Shape{2 * margin_}, -2.0F)) {
    for (const Operand& operand : call.operands)
      pointers.push_back(
          memory_.emplace_back(mesh, sw::Shape{operand.elements + 2 * margin_}).local().data() + margin_);
    if (call.before) call.before({.workspace = workspace()});
    reset();
  }

  /// As long as the call needs, and `offset` bytes from `start`.
  Workspace workspace_at(float* start, std::int64_t offset) const {
    return {reinterpret_cast<std::byte*>(start) + offset, static_cast<std::size_t>(call.workspace_bytes)};
  }
  Workspace workspace(std::int64_t offset = 0) { return workspace_at(scratch_.local().data(), offset); }

  void run(const Resources& with) const { call.run(pointers, with); }

  /// Gives inputs their values, and all else -1.
  void reset() {
    for (std::size_t i = 0; i < memory_.size(); ++i) {
      const Operand& operand = call.operands[i];
      Floats values(static_cast<std::size_t>(memory_[i].local().size()), -1);
      if (operand.role != Operand::output)
        std::ranges::copy(counting<float>(operand.elements, mesh_.rank() + 1), values.begin() + margin_);
      if (operand.role == Operand::ids)
        std::memcpy(values.data() + margin_, prepared::ids_of(mesh_.rank()).data(),
                    static_cast<std::size_t>(operand.elements) * 4);
      write(mesh_, memory_[i].local(), values);
    }
  }

  std::vector<Floats> contents() const {
    std::vector<Floats> all;
    for (const auto& tensor : memory_) all.push_back(read(mesh_, tensor.local()));
    return all;
  }

 private:
  const Line& mesh_;
  std::int64_t margin_;  // in elements
  sw::LocalTensor<float, 1, Line> scratch_;
  std::vector<sw::LocalTensor<float, 1, Line>> memory_;
};

}  // namespace testing
