// SPDX-License-Identifier: MIT
// The `route` and `limit` lines: through Paddle's pieces, and again through the router.
#pragma once

#include <shardwright/moe.hpp>

#include "conformance/cases.hpp"
#include "support/device_data.hpp"

namespace conformance {

class RouteCase {
  using Ids = std::vector<Index>;
  using Floats = std::vector<float>;
  template <class T, int DimCount>
  using Array = shardwright::LocalTensor<T, DimCount, testing::Line>;
  using Matrix = shardwright::DynShape<2>;

 public:
  RouteCase(const Json& line, const testing::Line& mesh) : line_(line), mesh_(mesh) {}

  /// Results are compared afterwards, so that a miss on one rank leaves no other waiting.
  void run() {
    through_pieces();
    through_router();
    expect(misses_.empty(), {"rank ", mesh_.rank(), " has the wrong", misses_});
  }

 private:
  template <class Value>
  Value own(const char* field) const {
    return line_.at(field).at(static_cast<std::size_t>(mesh_.rank())).get<Value>();
  }
  template <class T, int DimCount>
  void compare(const char* field, shardwright::View<T, DimCount> view) {
    compare(field, testing::read(mesh_, view));
  }
  template <class T>
  void compare(const char* field, const std::vector<T>& values) {
    if (values != own<std::vector<T>>(field)) misses_ += text({" ", field});
  }
  Array<float, 2> matrix(Index rows, const Floats& values = {}) const {
    return values.empty() ? testing::filled(mesh_, Matrix{rows, width_}, -1.0F)
                          : testing::holding(mesh_, Matrix{rows, width_}, values);
  }

  /// Each row times its expert's factor, plus `shift`.
  Array<float, 2> apply_experts(const Array<float, 2>& rows, float shift) const {
    Floats values = testing::read(mesh_, rows.local());
    auto value = values.begin();
    Index factor = mesh_.rank() * local_experts_ + 2;
    for (const Index count : own<Ids>("expert_count")) {
      for (Index i = 0; i < count * width_ && value != values.end(); ++i, ++value)
        *value = static_cast<float>(factor) * *value + shift;
      ++factor;
    }
    return matrix(rows.local().extent(0), values);
  }

  void through_pieces() {
    namespace moe = shardwright::moe;
    auto local = testing::filled(mesh_, shardwright::DynShape<1>(experts_), Index{-1});
    auto global = testing::filled(mesh_, shardwright::DynShape<1>(experts_), Index{-1});
    if (line_.contains("capacity")) {
      moe::limit_by_capacity(mesh_, gate_.local(), line_.at("capacity").get<Index>(), local.local(),
                             global.local(), gate_.local());
      compare("limited_local_count", local.local());
      compare("limited_global_count", global.local());
      compare("pruned_gate", gate_.local());
    }
    if (line_.contains("prob")) {
      const auto prob = testing::holding(mesh_, shardwright::DynShape<1>(tokens_), own<Floats>("prob"));
      moe::random_routing(mesh_, gate_.local(), weights_.local(), prob.local(), gate_.local());
      compare("routed_gate", gate_.local());
    }
    auto pos = testing::filled(mesh_, shardwright::DynShape<1>(slots_.size()), Index{-1});
    const Index kept = moe::count_by_gate(mesh_, gate_.local(), local.local(), global.local(), pos.local());
    compare("local_count", local.local());
    compare("global_count", global.local());
    const Ids order = testing::read(mesh_, pos.local().slice(0, 0, kept));
    compare("pos", order);

    Floats selected;
    for (const Index slot : order)
      selected.insert(selected.end(), x_.begin() + slot / top_k_ * width_,
                      x_.begin() + (slot / top_k_ + 1) * width_);
    auto sorted = matrix(kept, selected);
    const Ids received = testing::read(mesh_, global.local());
    auto rows = matrix(std::accumulate(received.begin(), received.end(), Index{0}));
    moe::global_scatter(mesh_, sorted.local(), local.local(), global.local(), rows.local());
    compare("dispatched", rows.local());
    moe::global_gather(mesh_, apply_experts(rows, 1).local(), local.local(), global.local(), sorted.local());
    Floats gathered(static_cast<std::size_t>(slots_.size() * width_));
    const Floats returned = testing::read(mesh_, sorted.local());
    for (Index i = 0; i < kept; ++i)
      std::copy_n(returned.begin() + i * width_, width_,
                  gathered.begin() + order[static_cast<std::size_t>(i)] * width_);
    compare("gathered", gathered);
  }

  /// The router applies the capacity itself, unless a random stage has to come after it.
  void through_router() {
    shardwright::moe::Config config{static_cast<int>(experts_), static_cast<int>(top_k_), 0, width_ * 4};
    for (const Json& count : line_.at("tokens"))
      config.max_tokens = greater(config.max_tokens, count.get<Index>());
    if (line_.value("capacity", 0) > 0 && !line_.contains("prob")) {
      config.keep = shardwright::moe::Keep::first;
      config.capacity = line_.at("capacity").get<Index>();
      testing::write(mesh_, gate_.local(), own<Ids>("gate"));
    }
    auto router = shardwright::moe::prepare_router(mesh_, config);
    router.route(gate_.local());
    compare("expert_count", router.counts());
    auto rows = matrix(router.rows());
    router.dispatch(matrix(tokens_, x_).local(), rows.local());
    compare("dispatched", rows.local());
    const auto results = apply_experts(rows, 1);
    auto y = matrix(tokens_);
    router.combine(results.local(), weights_.local(), y.local());
    compare("y", y.local());

    Floats gradient;
    for (Index i = 0; i < tokens_ * width_; ++i)
      gradient.push_back(static_cast<float>(1 + (mesh_.rank() + i) % 5));
    auto weight_gradient = testing::filled(mesh_, slots_, -1.0F);
    router.combine_backward(matrix(tokens_, gradient).local(), results.local(), weights_.local(),
                            rows.local(), weight_gradient.local());
    compare("grad_weight", weight_gradient.local());
    router.dispatch_backward(apply_experts(rows, 0).local(), y.local());
    compare("grad_x", y.local());
  }

  const Json& line_;
  const testing::Line& mesh_;
  const Index local_experts_ = line_.at("local_experts").get<Index>();
  const Index experts_ = local_experts_ * mesh_.size();
  const Index top_k_ = line_.at("topk").get<Index>();
  const Index width_ = line_.at("width").get<Index>();
  const Index tokens_ = own<Index>("tokens");
  const Matrix slots_{tokens_, top_k_};
  const Floats x_ = testing::counting<float>(tokens_ * width_, 100 * mesh_.rank() + 1);
  Array<Index, 2> gate_ = testing::holding(mesh_, slots_, own<Ids>("gate"));
  const Array<float, 2> weights_ = testing::holding(mesh_, slots_, own<Floats>("weight"));
  std::string misses_;
};

inline void check_route(const Json& line) {
  harness::launch(shardwright::Mesh{line.at("world").get<int>()},
                  [&](const testing::Line& mesh) { RouteCase(line, mesh).run(); });
}

inline void check_limit(const Json& line) {
  harness::launch(shardwright::Mesh{1}, [&](const testing::Line& mesh) {
    const auto array = [&](const char* field) {
      const auto values = line.at(field).get<std::vector<Index>>();
      return testing::holding(mesh, shardwright::DynShape<1>(values.size()), values);
    };
    auto granted = array("count");
    shardwright::moe::limit_by_capacity(mesh, array("count").local(), array("capacity").local(),
                                        granted.local());
    expect(testing::read(mesh, granted.local()) == line.at("out").get<std::vector<Index>>(),
           {"the wrong counts are granted"});
  });
}

}  // namespace conformance
