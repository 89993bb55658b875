// SPDX-License-Identifier: MIT
// A list on which ranks have agreed, at its present shapes, and one rank's schedule for it.
#pragma once

#include "shardwright/ops/reshard/list.hpp"

namespace shardwright::detail::reshard {

/// One for each input.
using Shapes = std::vector<std::vector<std::int64_t>>;

/// Its buffers are the inputs, one for each entry, and then the outputs.
class ListPlan {
 public:
  std::vector<ListEntry> entries;
  List<int> hosts;
  ListPlanner::Settings settings = {};  ///< but for the hosts

  ListPlan(const ReshardList& list, int rank) : targets_(Inside::of(list)), rank_(rank) {
    for (const Parts& parts : targets_)
      for (const GroupMove& part : parts) {
        entries.push_back({&part, buffers()});
        add_buffer("input ", names_.size(), part);
        largest_.push_back(part.shape);
      }
    auto entry = entries.begin();
    for (const Parts& parts : targets_) {
      for (std::size_t i = 0; i < parts.size(); ++i) (entry++)->output = buffers();
      add_buffer("output ", names_.size() - entries.size(), parts[0]);
    }
  }
  /// The entries point into the vectors of its targets, which a move keeps.
  ListPlan(ListPlan&&) = default;

  int buffers() const { return static_cast<int>(names_.size()); }
  const char* name_of(int buffer) const { return names_[static_cast<std::size_t>(buffer)].c_str(); }
  Dims extents_of(int rank, int buffer) const {
    const GroupMove& part = *moves_[static_cast<std::size_t>(buffer)];
    return is_input(buffer) ? part.from.local_dims(part.shape, rank)
                            : part.to.local_dims(part.target_shape, rank);
  }

  Schedule schedule() const {
    Schedule planned({rank_}, nullptr);
    for (int buffer = 0; buffer < buffers(); ++buffer) {
      const GroupMove& part = *moves_[static_cast<std::size_t>(buffer)];
      planned.add_buffer({is_input(buffer) ? BufferRole::input : BufferRole::output,
                          extents_of(rank_, buffer), is_input(buffer) ? part.source_type : part.target_type});
    }
    ListPlanner::Settings with_hosts = settings;
    with_hosts.hosts = hosts.all();
    ListPlanner(planned, with_hosts).plan(entries);
    return planned;
  }

  /// Whether the inputs have those shapes, or with none their largest.
  bool has_shapes(const Shapes* shapes) const {
    if (shapes == nullptr) return is_largest_;
    return std::ranges::equal(*shapes, entries, [](const std::vector<Index>& shape, const ListEntry& entry) {
      return std::ssize(shape) <= max_dims && dims_from(shape, "a shape") == entry.move->shape;
    });
  }

  /// After an error it has no shapes until it is given good ones.
  void set_shapes(const ArgumentChecks& call, const Shapes* shapes) {
    if (shapes != nullptr && shapes->size() != entries.size())
      call.refuse<ShapeError>(
          {"the call has ", shapes->size(), " shapes, but the list has ", entries.size(), " inputs."});
    is_largest_ = false;
    std::size_t input = 0;
    bool all_largest = true;
    for (Parts& parts : targets_) {
      const auto resize = [&] {
        for (GroupMove& part : parts) {
          const Dims& largest = largest_[input];
          part.shape = shapes == nullptr ? largest : dims_from((*shapes)[input], "its shape");
          ++input;
          all_largest = all_largest && part.shape == largest;
          for (int dim = 0; dim < largest.count; ++dim)
            if (part.shape.count != largest.count || part.shape[dim] > largest[dim])
              fail<ShapeError>(
                  {"shape ", part.shape, " exceeds ", largest, ", the largest that the list has."});
        }
        join(parts);
      };
      with_context(resize, [&] { return tensor_text(parts[0].name); });
    }
    is_largest_ = all_largest;
  }

  /// Ranks must agree on the shapes too.
  std::uint64_t digest_with_shapes(std::uint64_t digest) const {
    for (const ListEntry& entry : entries)
      for (int dim = 0; !is_largest_ && dim < entry.move->shape.count; ++dim)
        digest = digest_of_number(entry.move->shape[dim], digest);
    return digest;
  }

 private:
  bool is_input(int buffer) const { return buffer < std::ssize(entries); }
  void add_buffer(const char* role, std::size_t number, const GroupMove& part) {
    names_.push_back(text({role, number, " (\"", part.name, "\")"}));
    moves_.push_back(&part);
  }

  std::vector<Parts> targets_;
  int rank_;
  std::vector<Dims> largest_;  // by input
  bool is_largest_ = true;
  std::vector<std::string> names_;  // by buffer
  std::vector<const GroupMove*> moves_;
};

}  // namespace shardwright::detail::reshard
