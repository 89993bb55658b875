// SPDX-License-Identifier: MIT
// Collectives and reshards, which share their kernels.
#include "calls.hpp"

#include <bit>

#include "kernels.hpp"

namespace shardwright::python {
namespace {

using detail::Op;
using detail::Placement;

class StartedCall : public Request::State {
 public:
  explicit StartedCall(std::shared_ptr<detail::Call<Backend>> call) : request_(std::move(call)) {}
  bool test(Connection&) override { return request_.test(); }

 private:
  detail::Request<Backend, Reductions::Kernels> request_;
};

/// One from the mesh's cache that is not in flight, or else `plan()`.
template <class Call>
std::shared_ptr<Call> idle_call(const Device& mesh, const detail::CallKey& key, const auto& plan) {
  detail::PlanCache& plans = mesh.cache().cache->plans;
  for (int copy = 0;; ++copy) {
    const std::shared_ptr<void>* kept = plans.find(copy, mesh.options(), key);
    if (kept == nullptr) {
      std::shared_ptr<Call> made = detail::or_refuse(mesh.backend(), plan);
      plans.add(copy, mesh.options(), key, made, made->workspace_bytes);
      return made;
    }
    if (!static_cast<Call*>(kept->get())->in_flight) return std::static_pointer_cast<Call>(*kept);
  }
}

detail::Pattern pattern_of(Pattern pattern, Op op, int root, int ranks, Index count) {
  const auto all_at_root = [&] {
    std::vector<Index> sizes(static_cast<std::size_t>(ranks));
    sizes[static_cast<std::size_t>(root)] = count;
    return Placement::shard(0, detail::cut_of(Sizes<dyn>{sizes}));
  };
  switch (pattern) {
    case Pattern::all_reduce: return detail::all_reduce_pattern(op);
    case Pattern::all_gather: return detail::all_gather_pattern(0);
    case Pattern::reduce_scatter: return detail::reduce_scatter_pattern(0, op);
    case Pattern::broadcast: return detail::broadcast_pattern(root);
    case Pattern::reduce: return {{"reduce<@> to %", root, 0, op}, Placement::partial(op), all_at_root()};
    case Pattern::gather: return {{"gather to %", root}, Placement::shard(0), all_at_root()};
    case Pattern::scatter: break;
  }
  return detail::scatter_pattern(0, root);
}

detail::Buffer flat(std::byte* data, Index count) {
  return {data, detail::make_dims(count), detail::make_dims(1)};
}

}  // namespace

Started start_collective(const Device& mesh, Pattern pattern, Op op, int root, const Flat& arrays,
                         Index count, Limit limit) {
  using Call = detail::MoveCall<Backend>;
  const detail::ElementType& type = arrays.element.type;
  const detail::CallKey key{&detail::call_kind<Call>,
                            detail::make_dims(count, static_cast<Index>(pattern), static_cast<Index>(op),
                                              &arrays.element - elements.data()),
                            root};
  const auto call = idle_call<Call>(mesh, key, [&] {
    mesh.grid().coordinate(root, 0);  // refuses a rank that does not exist
    const int kernel = op == Op::none ? 0 : Reductions::kernel_for(type, op);
    auto made = detail::plan_pattern(mesh.backend(), mesh.options(),
                                     pattern_of(pattern, op, root, mesh.size(), count),
                                     detail::make_dims(count), type, false);
    for (detail::Round& round : made->schedule.all_rounds) round.kernel = kernel;
    return made;
  });
  const auto part = [&](std::byte* data, int buffer) {
    return flat(data, call->schedule.buffers[buffer].extents[0]);
  };
  call->check<void>(part(arrays.input, detail::input_buffer), part(arrays.output, detail::output_buffer),
                    nullptr, {.timeout = limit});
  return std::make_unique<StartedCall>(call);
}

Started start_all_to_all(const Device& mesh, const Flat& arrays, std::span<const Index> sent,
                         std::span<const Index> received, Limit limit) {
  using Call = detail::RowCall<Backend>;
  const auto total = [](std::span<const Index> counts) {
    return std::accumulate(counts.begin(), counts.end(), Index{0});
  };
  // Counts that change from call to call share a few plans.
  const auto largest =
      static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(std::max(total(sent), total(received)))));
  const auto call = idle_call<Call>(
      mesh, {&detail::call_kind<Call>, detail::make_dims(largest, &arrays.element - elements.data())}, [&] {
        return std::make_shared<Call>(mesh.backend(), mesh.options(), "all_to_all",
                                      detail::make_dims(largest), arrays.element.type);
      });
  call->check(flat(arrays.input, total(sent)), sent, flat(arrays.output, total(received)), received,
              {.timeout = limit});
  return std::make_unique<StartedCall>(call);
}

Started start_barrier(const Device& mesh, Limit limit) {
  using Call = detail::Call<Backend>;
  const auto call = idle_call<Call>(mesh, {&detail::call_kind<Call>, {}},
                                    [&] { return detail::plan_barrier(mesh.backend(), mesh.options()); });
  call->take({.timeout = limit});
  if (!call->is_bound()) call->bind();
  return std::make_unique<StartedCall>(call);
}

struct Reshard::State : Reductions::Reshard {
  using Reductions::Reshard::Reshard;
};

Reshard::Reshard(std::shared_ptr<Group> group, const ReshardList& list) : group_(std::move(group)) {
  state_ = group_->use([&](const Device& mesh) { return std::make_unique<State>(mesh, list); });
}

Reshard::~Reshard() { group_->discard(state_); }

void Reshard::run(const std::vector<DynView>& inputs, const std::vector<DynView>& outputs) {
  group_->use([&](const Device&) { return (*state_)(inputs, outputs), true; });
}

}  // namespace shardwright::python
