// SPDX-License-Identifier: MIT
// The safetensors of torch.distributed.checkpoint. Each file has a box of some tensors, and its metadata says
// where each box begins. Nothing says how large a tensor is, or how many files there are.
#pragma once

#include "rank_format.hpp"
#include "source.hpp"

namespace checkpoint {

inline constexpr const char* sharding_key = "DCP_SHARDING_INFO";

/// The boxes nearest to the manifest's parts. Each is in the first file that would have it.
inline Contents shards_of(Manifest manifest) {
  Contents contents{manifest.model};
  for (int rank = 1; rank <= manifest.ranks; ++rank) {
    char name[64];
    std::snprintf(name, sizeof name, "shard-%05d-model-00001-of-00001.safetensors", rank);
    contents.add_file(name);
  }
  for (auto& [name, placement] : manifest.placements)
    for (Cut& cut : placement)
      if (cut.segments.size() > 1) cut.segments = {{0, "chunks", {}}};
  for (const ModelTensor* tensor : stored_order(manifest.model)) {
    const std::vector<const Part*>& parts = manifest.parts_of(*tensor, *contents.parts);
    std::set<const Part*> written;
    for (std::size_t rank = 0; rank < parts.size(); ++rank)
      if (parts[rank] != nullptr && (parts[rank]->elements() > 0 || tensor->bytes == 0) &&
          written.insert(parts[rank]).second)
        contents.append(*tensor, rank, parts[rank]);
  }
  return contents;
}

inline Json shard_metadata(const Contents& contents, std::size_t file) {
  Json info = Json::object();
  for (const auto& [name, tensor] : contents.model.tensors)
    if (const Piece* piece = contents.find(name, file)) {
      Json& starts = info[name]["saved_offsets"] = Json::array();
      for (const Ranges& ranges : piece->part->held) starts.push_back(ranges.empty() ? 0 : ranges[0].first);
    }
  return {{sharding_key, info.dump()}, {"DCP_VERSION", "1.0"}, {"format", "pt"}};
}

class ShardFolder {
 public:
  /// It takes the tensors whose names begin with `prefix`, and drops that.
  static Source read(const fs::path& folder, const std::string& prefix) {
    ShardFolder reader{{folder, {}}};
    for (const std::string& name : names_in(folder, is_shard_name)) {
      const Header header = Header::read(folder, name);
      about(folder / name, [&] { reader.add(name, header, prefix); });
    }
    if (reader.tensors_.empty())
      refuse(folder, "its shards have no tensor whose name begins with " + printable(prefix));
    about(folder, [&] { reader.finish(); });
    add_config(reader.source_.contents.model, folder);
    return std::move(reader.source_);
  }

 private:
  static constexpr std::int64_t most_file_bytes = 5'000'000'000;  // of the merged model

  explicit ShardFolder(Source source) : source_(std::move(source)) { source_.has_replicas_to_compare = true; }

  void add(const std::string& name, const Header& header, const std::string& prefix) {
    using detail::require;
    require(header.metadata.value(sharding_key, Json()).is_string(),
            std::string("its metadata has no ") + sharding_key);
    const Json info = parse_object(sharding_key, header.metadata[sharding_key]);
    Contents& contents = source_.contents;
    contents.add_file(name);
    source_.open(header.path, header.data_start);
    for (TensorInfo tensor : header.tensors) {
      if (!tensor.name.starts_with(prefix)) continue;
      about("tensor " + printable(tensor.name), [&] {
        const Extents starts = detail::read_sizes(info.value(tensor.name, Json::object()), "saved_offsets");
        require(starts.size() == tensor.shape.size(), "it does not have an offset for each dimension");
        tensor.name.erase(0, prefix.size());
        ModelTensor& whole = tensors_.try_emplace(tensor.name, ModelTensor{tensor}).first->second;
        require(whole.dtype == tensor.dtype && whole.shape.size() == starts.size(),
                "its type or its dimensions differ from those in an earlier shard");
        for (std::size_t dim = 0; dim < starts.size(); ++dim) {
          require(starts[dim] < std::int64_t{1} << 61 && (tensor.element_bytes > 0 || starts[dim] == 0),
                  "it cannot begin at its offsets");
          whole.shape[dim] = std::max(whole.shape[dim], starts[dim] + tensor.shape[dim]);
        }
        contents.add(tensor, {contents.files.size() - 1, tensor.offset - header.data_start,
                              contents.parts->keep(Part::box(starts, tensor.shape))});
      });
    }
  }

  void check_coverage(const ModelTensor& tensor) {
    std::set<const Part*> boxes;
    for (const Piece& piece : source_.contents.pieces.at(tensor.name))
      if (piece.part->elements() > 0) boxes.insert(piece.part);
    long double missing = 1;  // which cannot overflow
    for (const std::int64_t extent : tensor.shape) missing *= static_cast<long double>(extent);
    for (const Part* box : boxes) missing -= static_cast<long double>(box->elements());
    if (missing > 0)
      throw std::runtime_error("no shard has some of tensor " + printable(tensor.name) +
                               ". Is a file missing?");
    if (!checked_.insert(boxes).second) return;
    const auto meet = [](const Ranges& a, const Ranges& b) {
      return a[0].first < b[0].second && b[0].first < a[0].second;
    };
    for (auto box = boxes.begin(); box != boxes.end(); ++box)
      for (auto other = boxes.begin(); other != box; ++other)
        if (std::ranges::equal((*box)->held, (*other)->held, meet))
          throw std::runtime_error("shards of tensor " + printable(tensor.name) +
                                   " overlap in part. Do they come from two saves?");
  }

  /// Makes up the files of the whole model.
  void finish() {
    std::size_t count = 1;
    std::int64_t filled = 0;
    for (auto& [name, tensor] : tensors_) {
      check_coverage(tensor);
      tensor.bytes = bytes_of(tensor, Part::whole(tensor.shape));
      if (filled > 0 && filled + tensor.bytes > most_file_bytes) ++count, filled = 0;
      std::tie(tensor.file, tensor.offset) = std::pair(count - 1, filled);
      filled += tensor.bytes;
    }
    std::vector<ModelFile> files;
    for (std::size_t number = 1; number <= count; ++number) {
      char name[96];
      std::snprintf(name, sizeof name, "model-%05zu-of-%05zu.safetensors", number, count);
      files.push_back({count == 1 ? "model.safetensors" : name, R"({"__metadata__": {"format": "pt"}})"});
    }
    Model& model = source_.contents.model = laid_out(files, std::move(tensors_));
    if (count > 1) model.texts["model.safetensors.index.json"] = index_text(model);
  }

  Source source_;
  std::map<std::string, ModelTensor> tensors_;
  std::set<std::set<const Part*>> checked_;
};

}  // namespace checkpoint
