// SPDX-License-Identifier: MIT
// A list on which ranks have agreed, at its present shapes, and one rank's schedule for it.
#pragma once

#include "shardwright/ops/reshard/list.hpp"

namespace shardwright::detail::reshard {

/// One for each source.
using Shapes = std::vector<std::vector<std::int64_t>>;

/// A rank's part of one side of a move, or the scales of that.
struct Array {
  const GroupMove* move;
  BufferRole role;
  ElementType type;
  const Dims* block = nullptr;  ///< if it has a scale for each of these
  int view = -1;                ///< its place among a call's inputs and outputs; -1 if it is the call's own
  std::string name = {};

  Dims extents(int rank) const {
    const Dims part = role == BufferRole::input ? move->from.local_dims(move->shape, rank)
                                                : move->to.local_dims(move->target_shape, rank);
    return block == nullptr ? part : count_blocks(part, *block);
  }
};

/// A ScaleBlocks on three arrays, before the schedule if they are inputs, and otherwise after it.
struct BlockStep {
  const Dims* block;
  bool quantizes;
  int floats;
  int values;
  int scales;
};

/// Its arrays begin with the schedule's buffers, which are the inputs, one for each entry, and then the
/// outputs. Those that only its steps touch follow.
class ListPlan {
 public:
  std::vector<ListEntry> entries;
  std::vector<Array> arrays;
  std::vector<BlockStep> steps;
  int buffers = 0;
  int inputs = 0;  ///< of a call, as are the `views`, which count its outputs too
  int views = 0;
  List<int> hosts;
  ListPlanner::Settings settings = {};  ///< but for the hosts

  ListPlan(const ReshardList& list, int rank) : targets_(Inside::of(list)), rank_(rank) {
    std::vector<int> firsts;  // each target's first input, and then its first output
    for (const BufferRole role : {BufferRole::input, BufferRole::output}) {
      auto entry = entries.begin();
      for (const Target& target : targets_) {
        firsts.push_back(buffers);
        for (const Parts* parts : {&target.values, &target.scales}) {
          for (const GroupMove& part : *parts) {
            if (role == BufferRole::input) {
              entries.push_back({&part, buffers++});
              arrays.push_back({&part, role, part.source_type});
              continue;
            }
            if (&part == parts->data()) arrays.push_back({&part, role, part.target_type}), ++buffers;
            (entry++)->output = buffers - 1;
          }
        }
      }
    }
    auto first = firsts.begin();
    for (const Target& target : targets_) {
      const auto parts = static_cast<int>(target.values.size());
      for (int part = 0; part < parts; ++part)
        add_views(target, target.source_type, *first + part, *first + parts + part);
      for (const GroupMove& part : target.values) largest_.push_back(part.shape);
      inputs = views;
      ++first;
    }
    for (const Target& target : targets_) add_views(target, target.target_type, *first, *first + 1), ++first;
  }
  /// The entries point into the vectors of its targets, which a move keeps.
  ListPlan(ListPlan&&) = default;

  const std::vector<Target>& targets() const { return targets_; }
  const Array& array(int number) const { return arrays[static_cast<std::size_t>(number)]; }

  Schedule schedule() const {
    Schedule planned({rank_}, nullptr);
    for (int buffer = 0; buffer < buffers; ++buffer)
      planned.add_buffer({array(buffer).role, array(buffer).extents(rank_), array(buffer).type});
    ListPlanner::Settings with_hosts = settings;
    with_hosts.hosts = hosts.all();
    ListPlanner(planned, with_hosts).plan(entries);
    return planned;
  }

  /// Whether the sources have those shapes, or with none their largest.
  bool has_shapes(const Shapes* shapes) const {
    if (shapes == nullptr) return is_largest_;
    if (shapes->size() != largest_.size()) return false;
    auto shape = shapes->begin();
    for (const Target& target : targets_)
      for (const GroupMove& part : target.values)
        if (std::ssize(*shape) > max_dims || dims_from(*shape++, "a shape") != part.shape) return false;
    return true;
  }

  /// After an error it has no shapes until it is given good ones.
  void set_shapes(const ArgumentChecks& call, const Shapes* shapes) {
    if (shapes != nullptr && shapes->size() != largest_.size())
      call.refuse<ShapeError>(
          {"the call has ", shapes->size(), " shapes, but the list has ", largest_.size(), " inputs."});
    is_largest_ = false;
    std::size_t input = 0;
    bool all_largest = true;
    for (Target& target : targets_) {
      const auto resize = [&] {
        for (GroupMove& part : target.values) {
          const Dims& largest = largest_[input];
          part.shape = shapes == nullptr ? largest : dims_from((*shapes)[input], "its shape");
          ++input;
          all_largest = all_largest && part.shape == largest;
          for (int dim = 0; dim < largest.count; ++dim)
            if (part.shape.count != largest.count || part.shape[dim] > largest[dim])
              fail<ShapeError>(
                  {"shape ", part.shape, " exceeds ", largest, ", the largest that the list has."});
          if (target.has_scales() && part.shape != largest)
            fail<ShapeError>({"it has block scales, so its shape stays ", largest, "."});
        }
        join(target.values);
      };
      with_context(resize, [&] { return tensor_text(target.values[0].name); });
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
  /// For one side of a move, on which the caller has elements of `type`, and the schedule has those buffers.
  void add_views(const Target& target, const ElementType& type, int moved, int moved_scales) {
    const Array side = array(moved);
    const bool is_quantized = target.has_scales() && is_fp8(type);
    const auto add = [&](const ElementType& own, const Dims* block = nullptr) {
      arrays.push_back({side.move, side.role, own, block});
      return static_cast<int>(arrays.size()) - 1;
    };
    const bool converts = is_quantized == target.scales.empty() && target.has_scales();
    const int values = converts ? add(type) : moved;
    const int scales = converts && is_quantized ? add(element_type<float>, &target.block) : moved_scales;
    if (converts)
      steps.push_back({&target.block, is_quantized == (side.role == BufferRole::output),
                       is_quantized ? moved : values, is_quantized ? values : moved, scales});
    add_view(values, "");
    if (is_quantized) add_view(scales, "the scales of ");
  }

  void add_view(int number, const char* what) {
    Array& given = arrays[static_cast<std::size_t>(number)];
    const bool is_input = given.role == BufferRole::input;
    given.view = views++;
    given.name = text({is_input ? "input " : "output ", given.view - (is_input ? 0 : inputs), " (", what,
                       "\"", given.move->name, "\")"});
  }

  std::vector<Target> targets_;
  int rank_;
  std::vector<Dims> largest_;  // by source
  bool is_largest_ = true;
};

}  // namespace shardwright::detail::reshard
