// SPDX-License-Identifier: MIT
// Streams tensors between a model's files and the ranks' files, one reshard for each batch that fits in
// memory.
#pragma once

#include <atomic>

#include "rank_format.hpp"

namespace checkpoint {

/// A signal handler sets this, and the transfer then throws.
inline std::atomic<bool> interrupted{false};

/// One rank's tensors, which are read or written from first to last.
struct RankStream {
  const File* file;
  std::int64_t position;
  Checksum checksum;
};

/// In the model's files each rank takes a run of rows, and in its own file the part that the cut gives it.
class Transfer {
 public:
  enum class Direction { split, merge };

  /// The ranks' buffers together take `memory_bytes`, or what one row of a matrix needs if that is more.
  Transfer(const Manifest& manifest, Direction direction, std::vector<const File*> model_files,
           std::int64_t memory_bytes)
      : ranks_(manifest.ranks),
        splits_(direction == Direction::split),
        model_files_(std::move(model_files)),
        memory_bytes_(memory_bytes),
        by_rows_({ranks_}, {sw::Shard<0>{}}) {
    for (const ModelTensor* tensor : manifest.order()) add_blocks(*tensor, manifest.cut_of(*tensor));
  }

  void run(std::vector<RankStream>& streams) const {
    sw::threads::launch(
        sw::Mesh{ranks_},
        [&](const Group& group) { run_rank(group, streams[static_cast<std::size_t>(group.rank())]); },
        {.timeout = std::chrono::hours(24)});  // a rank may wait long for another's disk
  }

 private:
  using Group = sw::threads::DeviceMesh<sw::DynMesh<1>>;

  /// Rows that lie end to end in a model's file and are all divided alike, so any run of them can move alone.
  struct Block {
    const ModelTensor* tensor;
    std::int64_t offset;              ///< in the file
    std::vector<std::int64_t> shape;  ///< of a matrix, or of plain bytes
    std::int64_t element_bytes;
    sw::DynLayout layout;
    std::int64_t memory_per_row;  ///< on all ranks, before and after the move

    std::int64_t bytes_of(const std::vector<std::int64_t>& part) const {
      return std::accumulate(part.begin(), part.end(), element_bytes, std::multiplies());
    }
    std::int64_t row_bytes() const { return bytes_of(shape) / shape[0]; }
  };

  void add_blocks(const ModelTensor& tensor, const Cut& cut) {
    const auto add_bytes = [&](std::int64_t start, std::int64_t end, const std::vector<int>& holders) {
      const sw::DynLayout layout({std::ssize(holders)}, {sw::Replicate{}}, holders);
      blocks_.push_back({&tensor, tensor.offset + start, {end - start}, 1, layout, 1 + std::ssize(holders)});
    };
    if (tensor.bytes == 0) return;
    if (cut.is_replicated()) {
      std::vector<int> all(static_cast<std::size_t>(ranks_));
      std::iota(all.begin(), all.end(), 0);
      return add_bytes(0, tensor.bytes, all);
    }
    if (cut.dim == 1) {
      const sw::DynLayout layout = cut.layout(ranks_);
      std::int64_t columns = tensor.shape[1];
      for (int rank = 0; rank < ranks_; ++rank) columns += layout.local_shape(tensor.shape, rank)[1];
      return blocks_.push_back({&tensor, tensor.offset, tensor.shape, tensor.element_bytes, layout,
                                columns * tensor.element_bytes});
    }
    // Between two neighbouring edges, the same ranks hold every row.
    std::vector<std::tuple<int, std::int64_t, std::int64_t>> held;
    std::map<std::int64_t, std::vector<int>> holders_from;
    for (int rank = 0; rank < ranks_; ++rank)
      for (const auto& [start, end] : cut.held(tensor.shape, ranks_, rank)) {
        held.emplace_back(rank, start, end);
        holders_from.insert({{start, {}}, {end, {}}});
      }
    for (const auto& [rank, start, end] : held)
      for (auto edge = holders_from.find(start); edge->first < end; ++edge) edge->second.push_back(rank);
    const std::int64_t row_bytes = tensor.bytes / tensor.shape[0];
    for (auto edge = holders_from.begin(); edge->first < tensor.shape[0]; ++edge)
      add_bytes(edge->first * row_bytes, std::next(edge)->first * row_bytes, edge->second);
  }

  void run_rank(const Group& group, RankStream& stream) const {
    constexpr std::size_t most_blocks = 256;  // since plans take memory too
    std::vector<Block> batch;
    std::int64_t room = memory_bytes_;
    for (const Block& block : blocks_) {
      for (std::int64_t row = 0; row < block.shape[0];) {
        if (!batch.empty() && (room < block.memory_per_row || batch.size() == most_blocks)) {
          move(group, std::exchange(batch, {}), stream);
          room = memory_bytes_;
        }
        Block& rows = batch.emplace_back(block);
        rows.offset += row * block.row_bytes();
        rows.shape[0] = std::clamp<std::int64_t>(room / block.memory_per_row, 1, block.shape[0] - row);
        row += rows.shape[0];
        room -= rows.shape[0] * block.memory_per_row;
      }
    }
    if (!batch.empty()) move(group, batch, stream);
  }

  /// One rank's parts of a batch, end to end.
  struct Parts {
    std::unique_ptr<std::byte[]> memory;
    std::span<std::byte> all;
    std::vector<std::span<std::byte>> each;

    explicit Parts(const std::vector<std::int64_t>& sizes) {
      const auto bytes = static_cast<std::size_t>(std::reduce(sizes.begin(), sizes.end()));
      memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
      std::span<std::byte> rest = all = {memory.get(), bytes};
      for (const std::int64_t size : sizes)
        rest = rest.subspan(each.emplace_back(rest.first(static_cast<std::size_t>(size))).size());
    }
    std::vector<sw::DynView> views() const { return {each.begin(), each.end()}; }
  };

  void move(const Group& group, const std::vector<Block>& batch, RankStream& stream) const {
    if (interrupted) throw std::runtime_error("interrupted");
    sw::ReshardList list;
    std::vector<std::int64_t> row_sizes, cut_sizes;
    for (const Block& block : batch) {
      list.add(block.tensor->name, block.shape, sw::DynElement::bytes(block.element_bytes),
               splits_ ? by_rows_ : block.layout, splits_ ? block.layout : by_rows_);
      row_sizes.push_back(block.bytes_of(by_rows_.local_shape(block.shape, group.rank())));
      cut_sizes.push_back(block.bytes_of(block.layout.local_shape(block.shape, group.rank())));
    }
    auto reshard = sw::prepare_reshard(group, list);
    const Parts rows(row_sizes), cut(cut_sizes);
    const auto with_model_files = [&](const auto& access) {
      for (std::size_t i = 0; i < batch.size(); ++i) {
        const Block& block = batch[i];
        if (rows.each[i].empty()) continue;
        const std::int64_t first = by_rows_.local_runs(block.shape, group.rank(), 0)[0].global.start;
        access(*model_files_[block.tensor->file], block.offset + first * block.row_bytes(), rows.each[i]);
      }
    };
    if (splits_) {
      with_model_files([](const File& file, std::int64_t at, auto bytes) { file.read(at, bytes); });
      reshard(rows.views(), cut.views());
      stream.file->write(stream.position, cut.all);
    } else {
      stream.file->read(stream.position, cut.all);
      reshard(cut.views(), rows.views());
      with_model_files([](const File& file, std::int64_t at, auto bytes) { file.write(at, bytes); });
    }
    stream.checksum.add(cut.all);
    stream.position += std::ssize(cut.all);
  }

  int ranks_;
  bool splits_;
  std::vector<const File*> model_files_;
  std::int64_t memory_bytes_;
  sw::DynLayout by_rows_;
  std::vector<Block> blocks_;
};

}  // namespace checkpoint
