// SPDX-License-Identifier: MIT
#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>

#include "core/failure.hpp"

namespace shardwright::emulator {

/// Maps the opaque handles of an API to objects. A handle is never reused, so a stale one is always caught.
template <class Handle, class Object>
class Handles {
 public:
  Handle add(std::shared_ptr<Object> object) {
    next_ += spacing;
    const auto handle = reinterpret_cast<Handle>(next_);
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  /// @throws Refusal for a null handle, Failure for any other that is not live.
  const std::shared_ptr<Object>& at(Handle handle) const {
    refuse_unless(handle != nullptr, cudaErrorInvalidResourceHandle);
    const auto found = objects_.find(handle);
    if (found == objects_.end()) {
      throw Failure(text("use of a ", Object::noun, " that was destroyed or never created"),
                    cudaErrorInvalidResourceHandle);
    }
    return found->second;
  }

  std::shared_ptr<Object> remove(Handle handle) {
    std::shared_ptr<Object> object = at(handle);
    objects_.erase(handle);
    return object;
  }

 private:
  // Keeps clear of the small values that name the default streams.
  static constexpr std::uintptr_t spacing = 16;
  std::uintptr_t next_ = 0;
  std::unordered_map<Handle, std::shared_ptr<Object>> objects_;
};

}  // namespace shardwright::emulator
