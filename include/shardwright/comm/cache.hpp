// SPDX-License-Identifier: MIT
// What a rank keeps for its one-shot calls on a host: their plans, and the memory of results that it has
// freed. Nothing here is collective, so ranks may keep different things.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "shardwright/comm/options.hpp"
#include "shardwright/core/dims.hpp"
#include "shardwright/core/list.hpp"

namespace shardwright::detail {

/// Its address stands for a kind of call: a function with its template arguments.
template <class... Kind>
inline char call_kind = 0;

/// With the mesh and its options, all that the plan of a one-shot call depends on.
struct CallKey {
  const char* kind;
  Dims shape;
  int root = 0;
  List<Index> layouts = {};  ///< their values, if the types do not give them
};

/// Drops the plan that has been unused for longest.
class PlanCache {
 public:
  static constexpr int most_plans = 32;

  /// A number for the sub-mesh of `group` over the `axes`. The whole mesh is group 0.
  [[gnu::noinline]] int subgroup(int group, Index axes) {
    const Index name = Index{group} << 32 | axes;
    for (int known = 0; known < groups_.size(); ++known)
      if (groups_[known] == name) return known + 1;
    groups_.push_back(name);
    return groups_.size();
  }

  /// Null if there is none.
  [[gnu::noinline]] const std::shared_ptr<void>* find(int group, const Options& options, const CallKey& key) {
    for (Plan& plan : plans_) {
      if (plan.key.kind != key.kind || plan.key.shape != key.shape || plan.key.root != key.root ||
          plan.group != group || plan.options != options || plan.key.layouts != key.layouts)
        continue;
      plan.last_use = ++uses_;
      return &plan.call;
    }
    return nullptr;
  }

  /// `bytes` are those of the call's own workspace.
  [[gnu::cold, gnu::noinline]] void add(int group, const Options& options, const CallKey& key,
                                        std::shared_ptr<void> call, Index bytes) {
    if (options.cache_bytes == 0 || bytes > options.cache_bytes) return;
    while (plans_.size() == most_plans || bytes_ > options.cache_bytes - bytes) {
      Plan* oldest = plans_.begin();
      for (Plan& plan : plans_) oldest = plan.last_use < oldest->last_use ? &plan : oldest;
      bytes_ -= oldest->bytes;
      *oldest = std::move(plans_.back());
      plans_.shrink_to(plans_.size() - 1);
    }
    plans_.push_back({key, group, options, std::move(call), bytes, ++uses_});
    bytes_ += bytes;
  }

  [[gnu::cold]] void clear() {
    plans_.clear();
    bytes_ = 0;
  }

 private:
  struct Plan {
    CallKey key;
    int group;
    Options options;
    std::shared_ptr<void> call;
    Index bytes;
    Index last_use;
  };

  List<Plan> plans_;
  List<Index> groups_;
  Index bytes_ = 0;
  Index uses_ = 0;
};

/// Blocks whose pages have been touched, oldest first. A tensor may be destroyed on any thread, and after its
/// mesh has gone.
template <class Memory>
class BlockCache {
 public:
  static constexpr int most_blocks = 32;

  struct Block {
    Memory memory;
    Index bytes = 0;
    Index alignment = 1;
  };

  /// The newest of that size, or an empty one.
  Memory take(Index bytes, Index alignment) {
    const Lock lock(locked_);
    for (int i = count_ - 1; i >= 0; --i)
      if (blocks_[i].bytes == bytes && blocks_[i].alignment >= alignment) return remove(i);
    return {};
  }

  [[gnu::noinline]] void give(Block&& block, Index limit) {
    const Lock lock(locked_);
    if (is_closed_) return;
    while (count_ == most_blocks || bytes_ > limit - block.bytes) remove(0);
    bytes_ += block.bytes;
    blocks_[count_++] = std::move(block);
  }

  /// Whether it had any. One that `closes` keeps no more.
  [[gnu::cold, gnu::noinline]] bool clear(bool closes = false) {
    const Lock lock(locked_);
    is_closed_ = closes;
    const bool had_any = count_ > 0;
    while (count_ > 0) remove(count_ - 1);
    return had_any;
  }

 private:
  /// It is all but never contended, and then a mutex would be a tenth of a small call.
  struct Lock : Pinned {
    std::atomic<bool>& flag;

    explicit Lock(std::atomic<bool>& locked) : flag(locked) {
      while (flag.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    }
    ~Lock() { flag.store(false, std::memory_order_release); }
  };

  [[gnu::noinline]] Memory remove(int position) {
    Memory memory = std::move(blocks_[position].memory);
    bytes_ -= blocks_[position].bytes;
    for (--count_; position < count_; ++position) blocks_[position] = std::move(blocks_[position + 1]);
    return memory;
  }

  std::atomic<bool> locked_{false};
  bool is_closed_ = false;
  Block blocks_[most_blocks];
  int count_ = 0;
  Index bytes_ = 0;
};

template <class Memory>
struct MeshCache : Pinned {
  PlanCache plans;
  std::shared_ptr<BlockCache<Memory>> blocks = std::make_shared<BlockCache<Memory>>();

  [[gnu::cold]] ~MeshCache() { blocks->clear(true); }
};

/// A tensor's memory. If it was not zeroed, it goes to the mesh's cache afterwards, unless the mesh has gone.
template <class BackendType>
class TensorMemory {
  using Memory = typename BackendType::Memory;

 public:
  TensorMemory() = default;
  [[gnu::noinline]] TensorMemory(const BackendType& backend, const MeshCache<Memory>* cache, Index limit,
                                 Index bytes, Index alignment, bool zeroed)
      : block_{{}, bytes, alignment}, limit_(limit) {
    if constexpr (BackendType::caches) {
      // After a failure, a peer that stalled in mid-copy could still write to a block that was freed.
      if (!zeroed && bytes > 0 && bytes <= limit && !backend.has_failed()) {
        cache_ = cache->blocks;
        block_.memory = cache_->take(bytes, alignment);
        if (data() != nullptr) return;
      }
      // The cache must not be why there is no room.
      const auto attempt = [&] {
        return (block_.memory = backend.allocate(bytes, alignment, zeroed)).is_first_choice();
      };
      if (catching<LimitError>(attempt, [](LimitError&) { return false; })) return;
      if (!cache->blocks->clear() && data() != nullptr) return;
      block_.memory = {};
    }
    block_.memory = backend.allocate(bytes, alignment, zeroed);
  }
  TensorMemory(TensorMemory&&) noexcept = default;
  TensorMemory& operator=(TensorMemory&& other) noexcept {
    if (this == &other) return *this;
    give_back();
    block_ = std::move(other.block_);
    cache_ = std::move(other.cache_);
    limit_ = other.limit_;
    return *this;
  }
  ~TensorMemory() { give_back(); }

  std::byte* data() const { return block_.memory.data(); }

 private:
  void give_back() noexcept {
    if (cache_ != nullptr) cache_->give(std::move(block_), limit_);
  }

  typename BlockCache<Memory>::Block block_;
  std::shared_ptr<BlockCache<Memory>> cache_;
  Index limit_ = 0;
};

}  // namespace shardwright::detail
