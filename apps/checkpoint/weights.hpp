// SPDX-License-Identifier: MIT
// Where the demo's weights come from: a file, or a generator with distilgpt2's shapes.
#pragma once

#include <cstring>

#include "safetensors.hpp"

namespace checkpoint {

inline std::vector<TensorInfo> distilgpt2_shapes() {
  constexpr std::int64_t width = 768;
  std::vector<TensorInfo> tensors;
  const auto add = [&](const std::string& name, const std::vector<std::int64_t>& shape) {
    std::int64_t bytes = 4;
    for (const std::int64_t extent : shape) bytes *= extent;
    tensors.push_back({"transformer." + name, "F32", shape, 4,
                       tensors.empty() ? 0 : tensors.back().offset + tensors.back().bytes, bytes});
  };
  const auto add_layer = [&](const std::string& name, const std::vector<std::int64_t>& shape) {
    add(name + ".weight", shape);
    add(name + ".bias", {shape.back()});
  };
  add("wte.weight", {50257, width});
  add("wpe.weight", {1024, width});
  for (int number = 0; number < 6; ++number) {
    const std::string block = "h." + std::to_string(number) + ".";
    add_layer(block + "ln_1", {width});
    add(block + "attn.bias", {1, 1, 1024, 1024});
    add_layer(block + "attn.c_attn", {width, 3 * width});
    add_layer(block + "attn.c_proj", {width, width});
    add_layer(block + "ln_2", {width});
    add_layer(block + "mlp.c_fc", {width, 4 * width});
    add_layer(block + "mlp.c_proj", {4 * width, width});
  }
  add_layer("ln_f", {width});
  return tensors;
}

/// One rank's way to the checkpoint's bytes.
class Weights {
 public:
  /// With an empty path, every 8 bytes are a hash of their position.
  explicit Weights(const std::filesystem::path& path)
      : generated_(path.empty()), file_(path, std::ios::binary) {}

  void read(std::int64_t offset, std::int64_t bytes, std::byte* into) {
    if (generated_) return generate(offset, bytes, into);
    if (bytes > 0 && !file_.seekg(offset).read(reinterpret_cast<char*>(into), bytes))
      throw std::runtime_error("reading failed at byte " + std::to_string(offset) + ". Did the file change?");
  }

 private:
  static void generate(std::int64_t offset, std::int64_t bytes, std::byte* into) {
    for (std::int64_t at = offset; at < offset + bytes;) {
      std::uint64_t word = static_cast<std::uint64_t>(at / 8 + 1) * 0x9e3779b97f4a7c15U;
      word ^= word >> 29;
      const std::int64_t count = std::min(8 - at % 8, offset + bytes - at);
      if (count == 8) {
        std::memcpy(into + (at - offset), &word, 8);
      } else {
        std::memcpy(into + (at - offset), reinterpret_cast<const std::byte*>(&word) + at % 8,
                    static_cast<std::size_t>(count));
      }
      at += count;
    }
  }

  bool generated_;
  std::ifstream file_;
};

}  // namespace checkpoint
