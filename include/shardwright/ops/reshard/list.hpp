// SPDX-License-Identifier: MIT
// What a reshard is given: a list of tensors with their layouts, and for each call their memory.
#pragma once

#include "shardwright/ops/call.hpp"
#include "shardwright/plan/list.hpp"

namespace shardwright {
namespace detail::reshard {

/// The moves into one target.
using Parts = std::vector<GroupMove>;

inline std::string tensor_text(const std::string& name) { return text({"tensor \"", name, "\""}); }

/// Lays the parts end to end in their target, and checks their layouts against their shapes.
inline void join(Parts& parts) {
  const int dim = parts[0].joined_dim;
  Dims whole = parts[0].shape.with(dim, 0);
  for (GroupMove& part : parts) {
    if (part.shape.with(dim, whole[dim]) != whole)
      fail<ShapeError>({"a source of shape ", part.shape, " cannot be joined to shape ", whole,
                        " along dimension ", dim, "."});
    check_shape(part.shape, part.source_type.bytes);
    part.from = part.from.fitted_to(part.shape);
    part.offset = Dims{whole.count}.with(dim, whole[dim]);
    whole[dim] += lesser(part.shape[dim], INT64_MAX - whole[dim]);
    check_shape(whole, part.source_type.bytes);
  }
  const GroupLayout target = parts[0].to.fitted_to(whole);
  for (GroupMove& part : parts) {
    part.to = target;
    part.target_shape = whole;
  }
}

inline void check_reducible(const Layout& layout, const ElementType& type) {
  for (int axis = 0; axis < layout.grid.axes; ++axis)
    if (layout.grid.extent[axis] > 1 && !can_reduce(type.family, layout.on[axis].op))
      fail<UsageError>({to_text(type), " cannot be reduced by ", to_text(layout.on[axis].op),
                        ". A Partial layout needs DynElement::of<T>() of a number."});
}

}  // namespace detail::reshard

/// An element type as a value.
class DynElement {
 public:
  template <class T>
  static DynElement of() {
    detail::is_element<T>();
    return DynElement(detail::element_type<T>);
  }
  /// Of which only the size is known, so it can be moved but not reduced or converted.
  static DynElement bytes(std::int64_t size) {
    if (size < 1) detail::fail<UsageError>({"DynElement: an element has 1 byte or more, not ", size, "."});
    return DynElement({detail::Family::opaque, size});
  }

  std::int64_t size() const { return inside_.bytes; }

 private:
  explicit DynElement(const detail::ElementType& type) : inside_(type) {}

  friend detail::Inside;
  detail::ElementType inside_;
};

/// A rank's part of one tensor: a View, or bytes that hold it in row-major order. An empty one will do where
/// the rank holds nothing.
class DynView {
 public:
  DynView() = default;
  template <class T, int Dims>
  DynView(const View<T, Dims>& view)
      : inside_{detail::buffer_of(view), detail::element_type<T>, -1, std::is_const_v<T>} {}
  /// Such as a span or a vector of std::byte.
  template <class Bytes>
    requires std::convertible_to<Bytes, std::span<const std::byte>> && std::ranges::borrowed_range<Bytes>
  DynView(Bytes&& bytes)  // NOLINT(bugprone-forwarding-reference-overload): a DynView is no range
      : inside_{{const_cast<std::byte*>(std::data(bytes))},
                {},
                std::ssize(bytes),
                std::is_const_v<std::remove_pointer_t<decltype(std::data(bytes))>>} {}
  /// Strides count elements; by default it is row-major.
  template <class Data>
  DynView(Data* data, const DynElement& element, const std::vector<std::int64_t>& shape,
          const std::vector<std::int64_t>& strides = {})
      : inside_{{static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(data))),
                 detail::dims_from(shape, "a view")},
                detail::Inside::of(element),
                -1,
                std::is_const_v<Data>} {
    if (!strides.empty() && strides.size() != shape.size())
      detail::fail<ShapeError>(
          {"DynView: there are ", strides.size(), " strides for ", shape.size(), " dimensions."});
    inside_.buffer.strides = inside_.buffer.extents.dense_strides();
    std::ranges::copy(strides, inside_.buffer.strides.at);
  }

  friend bool operator==(const DynView&, const DynView&) = default;

 private:
  struct Memory {
    detail::Buffer buffer;
    detail::ElementType type;
    std::int64_t bytes = 0;  ///< -1 for a View
    bool is_const = false;

    friend bool operator==(const Memory&, const Memory&) = default;
  };

  friend detail::Inside;
  Memory inside_;
};

/// The tensors of a reshard. Every rank of the group builds the same list. Each source is one input of a
/// call, and each `add` one output, in the order in which they were added.
class ReshardList {
 public:
  struct Source {
    std::vector<std::int64_t> shape;
    DynLayout layout;
  };

  /// `arrives_as` may be BFloat16 or Half for a tensor of floats.
  /// @throws ShapeError, UsageError that name the tensor; the list is then as it was.
  void add(const std::string& name, const std::vector<std::int64_t>& shape, const DynElement& element,
           const DynLayout& from, const DynLayout& to, const std::optional<DynElement>& arrives_as = {}) {
    add_fused(name, 0, element, {{shape, from}}, to, arrives_as);
  }
  template <std::int64_t... E>
  void add(const std::string& name, const Shape<E...>& shape, const DynElement& element,
           const DynLayout& from, const DynLayout& to, const std::optional<DynElement>& arrives_as = {}) {
    const detail::Dims extents = detail::dims_of(shape);
    add(name, std::vector<std::int64_t>(extents.at, extents.at + sizeof...(E)), element, from, to,
        arrives_as);
  }

  /// The target is the sources, joined along `dim`: separate q, k and v that land in one fused tensor.
  void add_fused(const std::string& name, int dim, const DynElement& element,
                 const std::vector<Source>& sources, const DynLayout& to,
                 const std::optional<DynElement>& arrives_as = {}) {
    inside_.push_back(detail::with_context(
        [&] { return moves(name, dim, sources, element, to, arrives_as.value_or(element)); },
        [&] { return detail::reshard::tensor_text(name); }));
  }

 private:
  using Moves = detail::reshard::Parts;

  static Moves moves(const std::string& name, int dim, const std::vector<Source>& sources,
                     const DynElement& element, const DynLayout& to, const DynElement& arrives_as) {
    using namespace detail;
    if (sources.empty()) fail<UsageError>({"there is no source."});
    const ElementType source_type = Inside::of(element);
    const ElementType target_type = Inside::of(arrives_as);
    if (source_type != target_type &&
        (source_type != element_type<float> ||
         (target_type != element_type<Half> && target_type != element_type<BFloat16>)))
      fail<UsageError>({to_text(source_type), " cannot arrive as ", to_text(target_type),
                        ". Only float is converted, to BFloat16 or Half."});
    const Dims first = dims_from(sources[0].shape, "its shape");
    dim = dim_of("add_fused", first, dim, first.count);
    const GroupLayout& target = Inside::of(to);
    reshard::check_reducible(target.layout, target_type);
    Moves parts;
    for (const Source& source : sources) {
      const GroupLayout& from = Inside::of(source.layout);
      if (source.shape.empty() &&
          (from.layout.axes_of(Kind::shard) | target.layout.axes_of(Kind::shard)) != 0)
        fail<ShapeError>({"a scalar has no dimension to shard."});
      reshard::check_reducible(from.layout, source_type);
      parts.push_back({from,
                       target,
                       dims_from(source.shape, "its shape"),
                       {},
                       {},
                       source_type,
                       target_type,
                       name,
                       dim,
                       sources.size() > 1});
    }
    reshard::join(parts);
    return parts;
  }

  friend detail::Inside;
  std::vector<Moves> inside_;
};

}  // namespace shardwright
