// SPDX-License-Identifier: MIT
// The calls that move tokens: expert routing and token dropping.
#pragma once

#include <shardwright/moe/config.hpp>
#include <shardwright/token_drop/sample.hpp>

#include "array.hpp"
#include "group.hpp"

namespace shardwright::python {

/// As moe::Router. Ids are int64, and weights have the type of the sums.
class Router : detail::Pinned {
 public:
  Router(std::shared_ptr<Group> group, const moe::Config& config);
  ~Router();

  std::vector<int> local_experts() const;
  /// Returns each local expert's rows.
  std::vector<int> route(const Array& ids, const std::optional<Array>& weights);
  void dispatch(const Array& tokens, const Array& rows);
  void combine(const Array& rows, const Array& weights, const Array& tokens);
  void dispatch_backward(const Array& row_gradient, const Array& token_gradient);
  void combine_backward(const Array& token_gradient, const Array& rows, const Array& weights,
                        const Array& row_gradient, const Array& weight_gradient);

 private:
  struct State;
  void step(const auto& work);

  std::shared_ptr<Group> group_;
  std::unique_ptr<State> state_;
};

// As the library's calls of the same names. Tokens are batch-first, and indices int64.

void sample_kept(const TokenDraw& draw, Index length, const Array& indices);
void gather_kept(const Array& tokens, const Array& indices, const Array& kept);
void gather_kept_backward(const Array& kept_gradient, const Array& indices, const Array& gradient);
void scatter_kept(const Array& tokens, const Array& kept, const Array& indices, const Array& out);
void scatter_kept_backward(const Array& gradient, const Array& indices, const Array& tokens_gradient,
                           const Array& kept_gradient);

}  // namespace shardwright::python
