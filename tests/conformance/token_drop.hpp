// SPDX-License-Identifier: MIT
// The lines of ltd.jsonl.
#pragma once

#include <shardwright/token_drop.hpp>

#include "conformance/cases.hpp"
#include "support/device_data.hpp"

namespace conformance::token_drop {

namespace sw = shardwright;
using testing::Line;
using Numbers = std::vector<std::int32_t>;

/// Row-major, whatever the nesting.
inline Numbers flat(const Json& nested) {
  if (!nested.is_array()) return Numbers(1, nested.get<std::int32_t>());
  Numbers all;
  for (const Json& part : nested)
    for (const std::int32_t value : flat(part)) all.push_back(value);
  return all;
}

inline Index number(const Json& line, const char* field) { return line.at(field).get<Index>(); }

template <int Count>
void expect_field(const Line& mesh, sw::View<float, Count> result, const Json& line, const char* field) {
  const Numbers expected = flat(line.at(field));
  expect(testing::read(mesh, result) == std::vector<float>(expected.begin(), expected.end()),
         {field, " is wrong"});
}

template <sw::TokenOrder Order>
void check_moves(const Line& mesh, const Json& line) {
  const Index batch = number(line, "batch");
  const auto tensor = [&](const char* length, Index first, Index step, Index period = INT64_MAX) {
    const Index tokens = number(line, length);
    const bool batch_first = Order == sw::TokenOrder::batch_first;
    const sw::Shape shape{batch_first ? batch : tokens, batch_first ? tokens : batch, number(line, "width")};
    std::vector<float> values;
    for (Index i = 0; i < shape.size(); ++i)
      values.push_back(static_cast<float>(first + step * (i % period)));
    return testing::holding(mesh, shape, values);
  };
  auto index_memory =
      testing::holding(mesh, sw::Shape{batch, number(line, "keep")}, flat(line.at("indices")));
  const auto indices = index_memory.local();
  auto x = tensor("length", 1, 1);
  auto z = tensor("keep", -1, -1);
  auto gradient = tensor("length", 1, 1, 7);
  auto part_gradient = tensor("keep", 10, 1, 5);
  auto whole = tensor("length", -7, 0);
  auto part = tensor("keep", -7, 0);

  sw::gather_kept_tokens<Order>(mesh, x.local(), indices, part.local());
  expect_field(mesh, part.local(), line, "gathered");
  sw::scatter_kept_tokens<Order>(mesh, x.local(), z.local(), indices, whole.local());
  expect_field(mesh, whole.local(), line, "scattered");
  sw::gather_kept_tokens_backward<Order>(mesh, gradient.local(), part_gradient.local(), indices,
                                         whole.local());
  expect_field(mesh, whole.local(), line, "gather_grad");
  sw::scatter_kept_tokens_backward<Order>(mesh, gradient.local(), indices, whole.local(), part.local());
  expect_field(mesh, whole.local(), line, "scatter_grad_full");
  expect_field(mesh, part.local(), line, "scatter_grad_part");

  const auto triple = [&](sw::View<float, 3> tokens) {
    std::vector<float> values = testing::read(mesh, tokens);
    for (float& value : values) value *= 3;
    testing::write(mesh, tokens, values);
  };
  sw::run_on_kept_tokens<Order>(mesh, indices, x.local(), part.local(), triple);
  expect_field(mesh, x.local(), line, "layer");
  sw::run_on_kept_tokens<Order>(mesh, indices, gradient.local(), part.local(), triple);
  expect_field(mesh, gradient.local(), line, "layer_grad");
}

inline void check_masks(const Line& mesh, const Json& line) {
  const Index layers = number(line, "layers"), batch = number(line, "batch"), heads = number(line, "heads");
  const Index length = number(line, "length"), keep = number(line, "keep");
  const sw::Shape shape{batch, heads, length, length};
  auto mask = testing::holding(mesh, shape, testing::counting<float>(shape.size(), 1));
  auto indices = testing::holding(mesh, sw::Shape{layers, batch, keep}, flat(line.at("indices")));
  auto bert = testing::filled(mesh, sw::Shape{layers, batch, heads, keep, keep}, 0.0F);
  sw::gather_kept_mask(mesh, mask.local(), indices.local(), bert.local());
  expect_field(mesh, bert.local(), line, "bert");
  const auto corner = sw::gpt_sample_tokens(mesh, sw::TokenDraw(), mask.local(), indices.local());
  auto dense = sw::pad_tensor<0>(mesh, corner, 0);
  expect_field(mesh, dense.local(), line, "gpt");
}

inline void check_sort(const Line& mesh, const Json& line) {
  const Json& rows = line.at("unsorted");
  auto indices = testing::holding(mesh, sw::Shape{rows.size(), rows.at(0).size()}, flat(rows));
  sw::token_sort(mesh, number(line, "length"), indices.local());
  expect(testing::read(mesh, indices.local()) == flat(line.at("sorted")), {"sorted is wrong"});
}

inline void check_schedule(const Json& line) {
  const sw::TokenSchedule schedule{number(line, "min"), number(line, "max"), number(line, "ramp_steps"),
                                   number(line, "multiple")};
  Index step = 0;
  for (const std::int32_t keep : flat(line.at("keep"))) {
    expect(schedule.kept(step) == keep, {"step ", step, " keeps ", schedule.kept(step), ", not ", keep});
    ++step;
  }
  const sw::TokenSchedule::Model model{number(line, "batch"), number(line, "layers"),
                                       number(line, "dropping_layers")};
  expect(schedule.layer_tokens(model, step) == number(line, "layer_tokens"), {"layer_tokens is wrong"});
}

inline bool has_kind(const std::string& kind) {
  return kind == "gather_scatter" || kind == "masks" || kind == "sort" || kind == "schedule";
}

inline void check(const Json& line) {
  const auto kind = line.at("kind").get<std::string>();
  if (kind == "schedule") return check_schedule(line);
  harness::launch(sw::Mesh{1}, [&](const Line& mesh) {
    if (kind == "sort") return check_sort(mesh, line);
    if (kind == "masks") return check_masks(mesh, line);
    if (line.at("batch_first").get<bool>()) return check_moves<sw::TokenOrder::batch_first>(mesh, line);
    check_moves<sw::TokenOrder::sequence_first>(mesh, line);
  });
}

}  // namespace conformance::token_drop
