// SPDX-License-Identifier: MIT
// The documented names of <shardwright/token_drop.hpp>.
#include <shardwright/token_drop.hpp>

namespace api {

namespace sw = shardwright;
using Line = sw::threads::DeviceMesh<sw::DynMesh<1>>;
using Tokens = sw::View<float, 3>;
using Mask = sw::View<float, 4>;

void choosing(const Line& mesh, Mask mask, sw::View<std::int32_t, 3> by_layer,
              sw::View<std::int64_t, 2> by_row, const std::int64_t* offset) {
  const sw::TokenDraw draw{.seed = 1, .step = 2, .first_row = 3, .first_layer = 4, .step_offset = offset};
  sw::sample_kept_tokens(mesh, draw, 8, by_layer, {.stream = {}});
  sw::sample_kept_tokens(mesh, draw, 8, by_row.select(0, 0));
  const Mask corner = sw::gpt_sample_tokens(mesh, draw, mask, by_layer);
  sw::bert_sample_tokens(mesh, draw, mask, by_layer, sw::View<float, 5>());
  sw::gather_kept_mask(mesh, mask, by_row, corner);
  sw::token_sort(mesh, 8, by_row);
}

void moving(const Line& mesh, Tokens tokens, Tokens kept, Tokens out, sw::View<std::int32_t, 2> indices) {
  sw::gather_kept_tokens(mesh, tokens, indices, kept);
  sw::gather_kept_tokens<sw::TokenOrder::sequence_first>(mesh, tokens, indices, kept, {.stream = {}});
  sw::scatter_kept_tokens<sw::TokenOrder::batch_first>(mesh, kept, indices, tokens);
  sw::scatter_kept_tokens(mesh, tokens, kept, indices, out);
  sw::gather_kept_tokens_backward(mesh, kept, indices, out);
  sw::gather_kept_tokens_backward(mesh, tokens, kept, indices, out);
  sw::scatter_kept_tokens_backward(mesh, tokens, indices, out, kept);
  sw::run_on_kept_tokens(mesh, indices, tokens, kept, [](Tokens) {});
}

constexpr sw::TokenSchedule schedule{.min_kept = 4, .max_kept = 8, .ramp_steps = 2, .multiple = 2};
constexpr sw::TokenSchedule::Model model{.batch = 1, .layers = 3, .dropping_layers = 1};
static_assert(schedule.kept(1) == 6 && schedule.layer_tokens(model, 1) == 20 &&
              schedule.layer_tokens(model, 1, 2) == 24);

}  // namespace api
