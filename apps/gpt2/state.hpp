// SPDX-License-Identifier: MIT
// One rank's part of the weights and of the KV cache, and the reshard that moves both to other ranks.
#pragma once

#include "../checkpoint/parallelism.hpp"
#include "blas.hpp"
#include "network.hpp"

namespace gpt2 {

namespace sw = shardwright;

struct Part {
  std::vector<std::int64_t> shape;  ///< of the whole tensor
  checkpoint::Cut cut;
  Matrix local;  ///< a vector is one column
  std::unique_ptr<float[]> memory;

  std::span<std::byte> bytes() const {
    return std::as_writable_bytes(
        std::span(local.data, static_cast<std::size_t>(local.rows * local.columns)));
  }
};

class State {
 public:
  /// The model lives on the first `ranks` ranks of a group, and any other holds nothing. The cache has room
  /// for `capacity` tokens. The weights are not yet filled in.
  State(const Network& network, std::int64_t capacity, int ranks, int rank)
      : network_(&network), capacity_(capacity), ranks_(ranks), rank_(rank) {
    const checkpoint::Placements placements =
        checkpoint::Placer::place(network.model, checkpoint::Json::object(), checkpoint::Rules(),
                                  {.ranks = ranks, .tensor = ranks}, network.heads);
    for (const auto& [name, tensor] : network.weights)
      add(name, tensor.shape,
          placements.contains(tensor.name) ? placements.at(tensor.name)[0] : checkpoint::Cut{});
    const checkpoint::Cut by_heads{0, {{network.heads, "units", {1}}}};
    for (std::int64_t layer = 0; layer < network.layers; ++layer)
      for (const char* name : {"keys", "values"})
        std::ranges::fill(
            add(block_name(layer) + name, {network.heads, capacity * network.head_size()}, by_heads).bytes(),
            std::byte{});
  }

  const Matrix& operator[](const std::string& name) const { return parts_.at(name).local; }

  /// The first row that this rank holds of a tensor that is cut by rows, if it holds any.
  std::int64_t first_row(const std::string& name) const {
    const Part& part = parts_.at(name);
    const auto held = held_of(part);
    return held.empty() ? 0 : held[0].first;
  }

  /// Reads only what this rank holds.
  void load() {
    for (const auto& [name, tensor] : network_->weights) {
      const Part& part = parts_.at(name);
      const auto file = checkpoint::File::open(network_->model.files[tensor.file].path);
      const std::int64_t rows = part.cut.dim == 1 ? tensor.shape[0] : 1;
      const std::int64_t row_bytes = tensor.bytes / rows;
      const std::int64_t index_bytes = row_bytes / tensor.shape[static_cast<std::size_t>(part.cut.dim)];
      const auto held = held_of(part);
      std::span<std::byte> rest = part.bytes();
      for (std::int64_t row = 0; row < rows; ++row)
        for (const auto& [start, end] : held) {
          const auto bytes = static_cast<std::size_t>((end - start) * index_bytes);
          file.read(tensor.offset + row * row_bytes + start * index_bytes, rest.first(bytes));
          rest = rest.subspan(bytes);
        }
    }
  }

  /// The same weights and cache on the first `ranks` ranks. Collective over `group`.
  template <class Device>
  State resharded(const Device& group, int ranks) const {
    State next(*network_, capacity_, ranks, rank_);
    sw::ReshardList list;
    std::vector<sw::DynView> inputs, outputs;
    for (const auto& [name, part] : parts_) {
      const Part& target = next.parts_.at(name);
      list.add(name, part.shape, sw::DynElement::of<float>(), part.cut.layout(ranks_),
               target.cut.layout(ranks));
      inputs.emplace_back(part.bytes());
      outputs.emplace_back(target.bytes());
    }
    sw::prepare_reshard(group, list)(inputs, outputs);
    return next;
  }

 private:
  checkpoint::Ranges held_of(const Part& part) const {
    return checkpoint::ranges_of(part.cut.layout(ranks_), part.shape, rank_, part.cut.dim);
  }

  Part& add(const std::string& name, const std::vector<std::int64_t>& shape, const checkpoint::Cut& cut) {
    std::vector<std::int64_t> local = cut.layout(ranks_).local_shape(shape, rank_);
    local.resize(2, 1);
    auto memory = std::make_unique_for_overwrite<float[]>(static_cast<std::size_t>(local[0] * local[1]));
    const Matrix matrix{memory.get(), local[0], local[1]};
    return parts_[name] = {shape, cut, matrix, std::move(memory)};
  }

  const Network* network_;
  std::int64_t capacity_;
  int ranks_;
  int rank_;
  std::map<std::string, Part> parts_;
};

}  // namespace gpt2
