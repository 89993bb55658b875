// SPDX-License-Identifier: MIT
#include <shardwright/moe.hpp>

#include "tokens.hpp"

namespace shardwright::python {

using detail::Accumulator;

struct Router::State : moe::Router<Device> {
  using moe::Router<Device>::Router;
};

Router::Router(std::shared_ptr<Group> group, const moe::Config& config) : group_(std::move(group)) {
  state_ = group_->use([&](const Device& mesh) { return std::make_unique<State>(mesh, config); });
}

Router::~Router() { group_->discard(state_); }

void Router::step(const auto& work) {
  group_->use([&](const Device&) { return work(), true; });
}

std::vector<int> Router::local_experts() const {
  return {state_->local_experts().begin(), state_->local_experts().end()};
}

std::vector<int> Router::route(const Array& ids, const std::optional<Array>& weights) {
  return group_->use([&](const Device&) {
    const auto slots = ids.as<const Index, 2>("ids");
    weights ? state_->route(slots, weights->as<const float, 2>("weights")) : state_->route(slots);
    return std::vector<int>(state_->host_counts().begin(), state_->host_counts().end());
  });
}

void Router::dispatch(const Array& tokens, const Array& rows) {
  // Ranks compare the type, so that no bfloat16 arrives as a float16.
  tokens.with_element([&]<class T>(T) {
    step([&] { state_->dispatch<T>(tokens.as<T, 2>("tokens"), rows.as<T, 2>("rows")); });
  });
}

void Router::combine(const Array& rows, const Array& weights, const Array& tokens) {
  rows.with_float("rows", [&]<class T>(T) {
    step([&] {
      state_->combine<T>(rows.as<T, 2>("rows"), weights.as<Accumulator<T>, 2>("weights"),
                         tokens.as<T, 2>("tokens"));
    });
  });
}

void Router::dispatch_backward(const Array& row_gradient, const Array& token_gradient) {
  row_gradient.with_float("gradients", [&]<class T>(T) {
    step([&] {
      state_->dispatch_backward<T>(row_gradient.as<T, 2>("gradients"), token_gradient.as<T, 2>("gradients"));
    });
  });
}

void Router::combine_backward(const Array& token_gradient, const Array& rows, const Array& weights,
                              const Array& row_gradient, const Array& weight_gradient) {
  rows.with_float("rows", [&]<class T>(T) {
    step([&] {
      state_->combine_backward<T>(token_gradient.as<T, 2>("gradients"), rows.as<T, 2>("rows"),
                                  weights.as<Accumulator<T>, 2>("weights"),
                                  row_gradient.as<T, 2>("gradients"),
                                  weight_gradient.as<Accumulator<T>, 2>("gradients"));
    });
  });
}

}  // namespace shardwright::python
