// SPDX-License-Identifier: MIT
// What a reshard is prepared for: a list of tensors with their layouts.
#pragma once

#include "shardwright/ops/reshard/target.hpp"
#include "shardwright/ops/reshard/view.hpp"

namespace shardwright {

/// What happens to a tensor of floats on its way.
struct Scaling {
  /// Multiplies each value, or each total of a Partial source, before it is rounded to the target's type.
  double factor = 1;
  /// Adds that to what the output holds, in which its replicas must agree.
  bool accumulate = false;
  /// The sides of a block in the last dimension, or in the last two. A side of the move that has 8-bit floats
  /// then has a second view, after theirs, with a `float` scale for each block.
  std::vector<std::int64_t> block = {};
};

/// The tensors of a reshard. Every rank of the group builds the same list. Each source is one input of a
/// call, and each `add` one output, in the order in which they were added.
class ReshardList {
 public:
  struct Source {
    std::vector<std::int64_t> shape;
    DynLayout layout;
  };

  /// A tensor of any float type may arrive as any other.
  /// @throws ShapeError, UsageError that name the tensor; the list is then as it was.
  void add(const std::string& name, const std::vector<std::int64_t>& shape, const DynElement& element,
           const DynLayout& from, const DynLayout& to, const std::optional<DynElement>& arrives_as = {},
           const Scaling& scaling = {}) {
    add_fused(name, 0, element, {{shape, from}}, to, arrives_as, scaling);
  }
  template <std::int64_t... E>
  void add(const std::string& name, const Shape<E...>& shape, const DynElement& element,
           const DynLayout& from, const DynLayout& to, const std::optional<DynElement>& arrives_as = {},
           const Scaling& scaling = {}) {
    const detail::Dims extents = detail::dims_of(shape);
    add(name, std::vector<std::int64_t>(extents.at, extents.at + sizeof...(E)), element, from, to, arrives_as,
        scaling);
  }

  /// The target is the sources, joined along `dim`: separate q, k and v that land in one fused tensor.
  void add_fused(const std::string& name, int dim, const DynElement& element,
                 const std::vector<Source>& sources, const DynLayout& to,
                 const std::optional<DynElement>& arrives_as = {}, const Scaling& scaling = {}) {
    const auto make = [&] {
      Target target{{}, detail::Inside::of(element), detail::Inside::of(arrives_as.value_or(element))};
      const detail::GroupLayout& placed = detail::Inside::of(to);
      check_types(target, placed.layout, scaling);
      add_moves(target, name, dim, sources, placed, {scaling.factor, detail::Op::sum, scaling.accumulate});
      if (!scaling.block.empty()) target.add_scales(scaling.block);
      return target;
    };
    inside_.push_back(detail::with_context(make, [&] { return detail::reshard::tensor_text(name); }));
  }

 private:
  using Target = detail::reshard::Target;

  static void check_reducible(const detail::Layout& layout, const detail::ElementType& type) {
    using namespace detail;
    for (int axis = 0; axis < layout.grid.axes; ++axis)
      if (layout.grid.extent[axis] > 1 && !can_reduce(type.family, layout.on[axis].op))
        fail<UsageError>({to_text(type), " cannot be reduced by ", to_text(layout.on[axis].op),
                          ". A Partial layout needs DynElement::of<T>() of a number."});
  }

  static void check_types(const Target& target, const detail::Layout& to, const Scaling& scaling) {
    using namespace detail;
    const bool has_floats =
        format_of(target.source_type) != Format::none && format_of(target.target_type) != Format::none;
    if (!has_floats && target.source_type != target.target_type)
      fail<UsageError>({to_text(target.source_type), " cannot arrive as ", to_text(target.target_type),
                        ". Only floats of up to 8 bytes are converted."});
    if (!has_floats && (scaling.factor != 1 || scaling.accumulate))
      fail<UsageError>({to_text(target.source_type),
                        " cannot be scaled or added to the output. Only floats of "
                        "up to 8 bytes can."});
    check_reducible(to, target.target_type);
    for (int axis = 0; axis < to.grid.axes; ++axis)
      if (const Op op = to.on[axis].op;
          (scaling.factor != 1 || scaling.accumulate) && op != Op::none && op != Op::sum)
        fail<UsageError>({"the terms of PartialOf<", to_text(op), "> cannot be scaled or added to."});
  }

  static void add_moves(Target& target, const std::string& name, int dim, const std::vector<Source>& sources,
                        const detail::GroupLayout& to, const detail::Conversion& conversion) {
    using namespace detail;
    if (sources.empty()) fail<UsageError>({"there is no source."});
    const Dims first = dims_from(sources[0].shape, "its shape");
    dim = dim_of("add_fused", first, dim, first.count);
    for (const Source& source : sources) {
      const GroupLayout& from = Inside::of(source.layout);
      if (source.shape.empty() && (from.layout.axes_of(Kind::shard) | to.layout.axes_of(Kind::shard)) != 0)
        fail<ShapeError>({"a scalar has no dimension to shard."});
      check_reducible(from.layout, target.source_type);
      target.values.push_back({from,
                               to,
                               dims_from(source.shape, "its shape"),
                               {},
                               {},
                               target.source_type,
                               target.target_type,
                               name,
                               dim,
                               sources.size() > 1,
                               conversion});
    }
    reshard::join(target.values);
  }

  friend detail::Inside;
  std::vector<Target> inside_;
};

}  // namespace shardwright
