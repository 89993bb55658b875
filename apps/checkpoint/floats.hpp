// SPDX-License-Identifier: MIT
// A model in another float type: its headers and its config, and the conversion of its values.
#pragma once

#include "contents.hpp"

namespace checkpoint {

struct FloatType {
  std::string_view dtype;  ///< in a header
  std::string_view name;   ///< in PyTorch
  sw::DynElement (*element)();
};

inline constexpr FloatType float_types[] = {{"F64", "float64", sw::DynElement::of<double>},
                                            {"F32", "float32", sw::DynElement::of<float>},
                                            {"F16", "float16", sw::DynElement::of<sw::Half>},
                                            {"BF16", "bfloat16", sw::DynElement::of<sw::BFloat16>}};

/// By either of its names; null for any other type.
inline const FloatType* float_type(std::string_view name) {
  const auto* const found = std::ranges::find_if(
      float_types, [&](const FloatType& type) { return type.dtype == name || type.name == name; });
  return found == std::end(float_types) ? nullptr : found;
}

/// The same model with these tensors, which differ only in their types. If none does, its files stay byte for
/// byte.
inline Model with_types(const Model& model, std::map<std::string, ModelTensor> tensors) {
  if (std::ranges::all_of(
          tensors, [&](const auto& each) { return each.second.dtype == model.tensors.at(each.first).dtype; }))
    return model;
  Model changed = laid_out(model.files, std::move(tensors));
  for (const auto& [name, text] : model.texts)
    changed.texts[name] = name == "config.json" ? text : index_text(changed, parse_object(name, text));
  return changed;
}

/// Only the words change, so that all else in the config stays as it was written.
inline void name_type_in(std::string& config, const FloatType& type) {
  for (const std::string_view key : {R"("dtype")", R"("torch_dtype")"})
    for (std::size_t at = 0; (at = config.find(key, at)) != std::string::npos;) {
      at = config.find_first_not_of(" \t\r\n:", at + key.size());
      if (at == std::string::npos || config[at] != '"') continue;
      const std::size_t length = config.find('"', at + 1) - at - 1;
      if (float_type(std::string_view(config).substr(at + 1, length)) != nullptr)
        config.replace(at + 1, length, type.name);
    }
}

/// All its floats become `type`, but for those whose names it `spares`.
inline Model converted(const Model& model, const FloatType& type, const auto& spares) {
  std::map<std::string, ModelTensor> tensors = model.tensors;
  for (auto& [name, tensor] : tensors)
    if (float_type(tensor.dtype) != nullptr && !spares(name)) {
      tensor.dtype = type.dtype;
      tensor.element_bytes = type.element().size();
    }
  Model changed = with_types(model, std::move(tensors));
  if (changed.texts.contains("config.json")) name_type_in(changed.texts["config.json"], type);
  return changed;
}

/// A reshard on one rank, which rounds once to nearest even.
class Converter {
 public:
  using Alone = sw::threads::DeviceMesh<sw::DynMesh<1>>;

  Converter(const Alone& mesh, std::int64_t most_elements) : mesh_(mesh), most_elements_(most_elements) {}

  void run(const FloatType& from, const std::byte* input, const FloatType& to, std::byte* output,
           std::int64_t count) {
    const auto [known, is_new] = calls_.try_emplace({&from, &to});
    if (is_new) {
      const sw::DynLayout here({1}, {sw::Replicate{}});
      sw::ReshardList list;
      list.add("values", {most_elements_}, from.element(), here, here, to.element());
      known->second = sw::prepare_reshard(mesh_, list);
    }
    known->second({sw::DynView(input, from.element(), {count})}, {sw::DynView(output, to.element(), {count})},
                  std::vector<Extents>{{count}});
  }

 private:
  const Alone& mesh_;
  std::int64_t most_elements_;
  std::map<std::pair<const FloatType*, const FloatType*>, sw::Reshard<Alone>> calls_;
};

}  // namespace checkpoint
