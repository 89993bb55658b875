// SPDX-License-Identifier: MIT
#include <shardwright/token_drop.hpp>

#include "tokens.hpp"

namespace shardwright::python {
namespace {

/// Token dropping needs no peers, so this stands in for both a mesh and its back end.
struct Alone : detail::HostBackend {
  using Backend = Alone;

  const Alone& backend() const { return *this; }
  static int rank() { return 0; }
  static int size() { return 1; }
  template <class A>
  static void launch(const detail::Batch& batch, Stream) {
    detail::host::Kernels<A>::run(batch);
  }
  static void perform(const auto& task, Stream) { detail::host::perform_now(task, 0); }
};

constexpr Alone alone;

View<const Index, 2> indices_in(const Array& indices) { return indices.as<const Index, 2>("indices"); }

}  // namespace

void sample_kept(const TokenDraw& draw, Index length, const Array& indices) {
  sample_kept_tokens(alone, draw, length, indices.as<Index, 3>("indices"));
}

void gather_kept(const Array& tokens, const Array& indices, const Array& kept) {
  gather_kept_tokens(alone, tokens.as_bytes<3>("tokens"), indices_in(indices),
                     kept.as_bytes<3>("kept tokens"));
}

void gather_kept_backward(const Array& kept_gradient, const Array& indices, const Array& gradient) {
  gradient.with_float("gradients", [&]<class T>(T) {
    gather_kept_tokens_backward(alone, kept_gradient.as<T, 3>("gradients"), indices_in(indices),
                                gradient.as<T, 3>("gradients"));
  });
}

void scatter_kept(const Array& tokens, const Array& kept, const Array& indices, const Array& out) {
  scatter_kept_tokens(alone, tokens.as_bytes<3>("tokens"), kept.as_bytes<3>("kept tokens"),
                      indices_in(indices), out.as_bytes<3>("tokens"));
}

void scatter_kept_backward(const Array& gradient, const Array& indices, const Array& tokens_gradient,
                           const Array& kept_gradient) {
  scatter_kept_tokens_backward(alone, gradient.as_bytes<3>("gradients"), indices_in(indices),
                               tokens_gradient.as_bytes<3>("gradients"),
                               kept_gradient.as_bytes<3>("gradients"));
}

}  // namespace shardwright::python
