// SPDX-License-Identifier: MIT
// Copies a model from one set of files to another. It joins each slab of a tensor in memory and hands out its
// parts, so the work grows only with the bytes and the pieces.
#pragma once

#include "floats.hpp"
#include "progress.hpp"
#include "slab.hpp"
#include "stream.hpp"

namespace checkpoint {

class Transfer {
 public:
  struct Side {
    const Contents& contents;
    std::vector<Stream>& streams;
  };

  /// Its buffers take at most `memory_bytes`. If it `compares`, it refuses pieces that disagree where they
  /// overlap.
  static void run(const Side& from, const Side& to, std::int64_t memory_bytes, bool compares) {
    // A slab stays in cache if it can, but not at the price of tiny reads and writes.
    const auto files = static_cast<std::int64_t>(std::max(from.streams.size(), to.streams.size()));
    const std::int64_t slab_bytes =
        std::min(memory_bytes / 4, std::max<std::int64_t>(1 << 20, files * (64 << 10)));
    std::int64_t total = 0;
    for (const auto& [name, tensor] : from.contents.model.tensors) total += tensor.bytes;
    sw::threads::launch(sw::Mesh{1}, [&](const Converter::Alone& mesh) {
      Transfer transfer(from, to, mesh, slab_bytes, total, compares);
      for (const ModelTensor* tensor : stored_order(from.contents.model))
        if (tensor->bytes > 0) transfer.move(*tensor);
    });
  }

 private:
  using Bytes = std::span<std::byte>;

  /// A tensor's pieces on one side.
  struct Pieces {
    std::vector<Piece> all;
    std::int64_t width;
  };

  Transfer(const Side& from, const Side& to, const Converter::Alone& mesh, std::int64_t slab_bytes,
           std::int64_t total, bool compares)
      : from_(from),
        to_(to),
        slab_bytes_(slab_bytes),
        compares_(compares),
        memory_(std::make_unique_for_overwrite<std::byte[]>(static_cast<std::size_t>(3 * slab_bytes))),
        converter_(mesh, slab_bytes / 2),
        progress_(total) {}

  std::byte* joined() const { return memory_.get(); }
  std::byte* converted() const { return memory_.get() + slab_bytes_; }
  std::byte* packed() const { return memory_.get() + 2 * slab_bytes_; }

  void move(const ModelTensor& tensor) {
    const ModelTensor& result = to_.contents.model.tensors.at(tensor.name);
    Pieces sources{from_.contents.pieces.at(tensor.name), tensor.element_bytes};
    Pieces targets{to_.contents.pieces.at(tensor.name), result.element_bytes};
    Extents shape = tensor.shape;
    Part flat;
    if (!can_be_cut(tensor)) {  // a scalar, or elements that share bytes
      shape = {tensor.element_bytes == 0 ? tensor.bytes : 1};
      flat = Part::whole(shape);
      for (Pieces* side : {&sources, &targets}) {
        side->width = std::max<std::int64_t>(side->width, 1);
        for (Piece& piece : side->all) piece.part = &flat;
      }
    }
    Slab slab(shape, slab_bytes_ / std::max(sources.width, targets.width));
    do {
      if (read(slab, sources) > slab.elements() && compares_) compare(slab, sources, tensor.name);
      const bool converts = tensor.dtype != result.dtype;
      if (converts)
        converter_.run(*float_type(tensor.dtype), joined(), *float_type(result.dtype), converted(),
                       slab.elements());
      write(slab, targets, converts ? converted() : joined());
      progress_.add(slab.elements() * sources.width);
    } while (slab.advance());
  }

  /// Calls `visit(piece, offset, bytes, place)` for those that have some of the slab. `place` is where in the
  /// slab those bytes lie, or negative if they lie apart.
  static void for_each_share(const Slab& slab, const Pieces& pieces, const auto& visit) {
    for (const Piece& piece : pieces.all)
      if (const auto [before, count] = slab.share_of(*piece.part); count > 0)
        visit(piece, piece.offset + before * pieces.width, static_cast<std::size_t>(count * pieces.width),
              slab.only_run(*piece.part, count) * pieces.width);
  }

  /// Calls `visit(in_slab, in_packed, bytes)` for each run of a piece's share.
  void for_each_run(const Slab& slab, const Piece& piece, std::int64_t width, std::byte* whole,
                    const auto& visit) const {
    std::byte* next = packed();
    slab.for_each_run(*piece.part, [&](std::int64_t first, std::int64_t count) {
      visit(whole + first * width, next, static_cast<std::size_t>(count * width));
      next += count * width;
    });
  }

  /// Returns the elements that it has read.
  std::int64_t read(const Slab& slab, const Pieces& sources) {
    std::int64_t total = 0;
    for_each_share(
        slab, sources, [&](const Piece& piece, std::int64_t offset, std::size_t bytes, std::int64_t place) {
          from_.streams[piece.file].read(offset, Bytes(place >= 0 ? joined() + place : packed(), bytes));
          if (place < 0)
            for_each_run(
                slab, piece, sources.width, joined(),
                [](std::byte* whole, std::byte* own, std::size_t size) { std::memcpy(whole, own, size); });
          total += static_cast<std::int64_t>(bytes);
        });
    return total / sources.width;
  }

  void compare(const Slab& slab, const Pieces& sources, const std::string& name) {
    for_each_share(
        slab, sources, [&](const Piece& piece, std::int64_t offset, std::size_t bytes, std::int64_t) {
          from_.streams[piece.file].read(offset, Bytes(packed(), bytes));
          for_each_run(slab, piece, sources.width, joined(),
                       [&](std::byte* whole, std::byte* own, std::size_t size) {
                         if (std::memcmp(whole, own, size) != 0)
                           throw std::runtime_error("the replicas of tensor " + printable(name) +
                                                    " disagree: " + from_.contents.files[piece.file] +
                                                    " has other values than a later file");
                       });
        });
  }

  void write(const Slab& slab, const Pieces& targets, std::byte* values) {
    for_each_share(
        slab, targets, [&](const Piece& piece, std::int64_t offset, std::size_t bytes, std::int64_t place) {
          if (place < 0)
            for_each_run(
                slab, piece, targets.width, values,
                [](std::byte* whole, std::byte* own, std::size_t size) { std::memcpy(own, whole, size); });
          to_.streams[piece.file].write(offset, Bytes(place >= 0 ? values + place : packed(), bytes));
        });
  }

  const Side& from_;
  const Side& to_;
  std::int64_t slab_bytes_;
  bool compares_;
  std::unique_ptr<std::byte[]> memory_;
  Converter converter_;
  Progress progress_;
};

}  // namespace checkpoint
