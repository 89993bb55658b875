// SPDX-License-Identifier: MIT
// The element types that Python can name, and arrays of them. This is where types become values.
#pragma once

#include <complex>
#include <shardwright/ops/reshard/view.hpp>
#include <tuple>

namespace shardwright::python {

struct Element {
  const char* name;  ///< as in NumPy and PyTorch
  int dlpack_code;
  detail::ElementType type;
  DynElement (*value)();
};

template <class T>
struct ElementOf : Element {
  constexpr ElementOf(const char* own_name, int code)
      : Element{own_name, code, detail::element_type<T>, DynElement::of<T>} {}
};

inline constexpr std::tuple typed_elements{
    ElementOf<float>("float32", 2),
    ElementOf<double>("float64", 2),
    ElementOf<Half>("float16", 2),
    ElementOf<BFloat16>("bfloat16", 4),
    ElementOf<Float8E4M3>("float8_e4m3fn", 10),
    ElementOf<Float8E5M2>("float8_e5m2", 12),
    ElementOf<std::int8_t>("int8", 0),
    ElementOf<std::int16_t>("int16", 0),
    ElementOf<std::int32_t>("int32", 0),
    ElementOf<std::int64_t>("int64", 0),
    ElementOf<std::uint8_t>("uint8", 1),
    ElementOf<std::uint16_t>("uint16", 1),
    ElementOf<std::uint32_t>("uint32", 1),
    ElementOf<std::uint64_t>("uint64", 1),
    ElementOf<bool>("bool", 6),
    ElementOf<std::complex<float>>("complex64", 5),
    ElementOf<std::complex<double>>("complex128", 5),
};
inline constexpr auto elements =
    std::apply([](const auto&... each) { return std::array{Element(each)...}; }, typed_elements);

/// Someone else's memory.
struct Array {
  std::byte* data = nullptr;
  const Element* element = nullptr;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;  ///< in elements

  template <class T, int Dims>
  View<T, Dims> as(const char* name) const {
    if (element->type != detail::element_type<T>)
      detail::fail<UsageError>(
          {"the ", name, " are ", element->name, ", but must be ", to_text(detail::element_type<T>), "."});
    return view<T, Dims>(name);
  }

  /// With its rows as bytes.
  template <int Dims>
  View<std::byte, Dims> as_bytes(const char* name) const {
    const std::int64_t width = element->type.bytes;
    Array bytes = *this;
    for (std::int64_t& stride : bytes.strides) stride *= width;
    if (!shape.empty()) {
      if (shape.back() > 1 && strides.back() != 1)
        detail::fail<UsageError>({"the last dimension of the ", name, " must be contiguous."});
      bytes.shape.back() *= width;
      bytes.strides.back() = 1;
    }
    return bytes.view<std::byte, Dims>(name);
  }

  /// Calls `work(T{})` with its type.
  void with_element(const auto& work) const {
    const auto visit = [&]<class T>(const ElementOf<T>& each) {
      if (element->type == each.type) work(T{});
    };
    std::apply([&](const auto&... each) { (visit(each), ...); }, typed_elements);
  }
  /// The same if it is a float that can be summed.
  void with_float(const char* name, const auto& work) const {
    const auto serves = [&]<class T>(T zero) {
      return element->type == detail::element_type<T> && (work(zero), true);
    };
    if (!serves(float{}) && !serves(double{}) && !serves(Half{}) && !serves(BFloat16{}))
      detail::fail<UsageError>(
          {"the ", name, " are ", element->name, ", but must be float32, float64, float16 or bfloat16."});
  }

 private:
  template <class T, int Dims>
  View<T, Dims> view(const char* name) const {
    if (shape.size() != Dims)
      detail::fail<ShapeError>(
          {"the ", name, " have ", shape.size(), " dimensions, but must have ", Dims, "."});
    std::array<std::int64_t, Dims> steps{};
    std::ranges::copy(strides, steps.begin());
    return {reinterpret_cast<T*>(data), DynShape<Dims>(detail::dims_from(shape, name)), steps};
  }
};

}  // namespace shardwright::python
