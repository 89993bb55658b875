// SPDX-License-Identifier: MIT
// Views from and to cuda::std::mdspan, which needs no more of CUDA than its headers.
#include <cuda/mdspan>
#include <cuda/std/mdspan>
#include <shardwright/core/mdspan.hpp>

#include "support/checks.hpp"

namespace {

namespace sw = shardwright;
namespace md = cuda::std;
using testing::check_mentions, testing::error_of;

template <class Layout, class Size = int, class T = int>
using Matrix = md::mdspan<T, md::dextents<Size, 2>, Layout>;
using Strided = Matrix<md::layout_stride>;

int numbers[64];

template <class M, class T>
void check_same_elements(const M& span, sw::View<T, 2> view) {
  REQUIRE(view.shape() == sw::Shape{span.extent(0), span.extent(1)});
  for (int i = 0; i < view.extent(0); ++i)
    for (int j = 0; j < view.extent(1); ++j) CHECK(&view(i, j) == &span(i, j));
}

template <class M, class E = sw::ShapeError>
std::string refusal(sw::View<int, 2> view) {
  return error_of<E>([&] { sw::to_mdspan<M>(view); });
}

TEST_CASE_TEMPLATE("an mdspan and its view name the same elements", M, Matrix<md::layout_right>,
                   Matrix<md::layout_left, std::size_t>, Matrix<md::layout_left, std::uint8_t, const int>,
                   md::mdspan<int, md::extents<int, 3, md::dynamic_extent>>,
                   cuda::restrict_mdspan<int, md::dextents<int, 2>>) {
  for (const int columns : {0, 1, 5}) {
    const M span(numbers, 3, columns);
    const auto view = sw::make_view(span);
    static_assert(std::same_as<decltype(view), const sw::View<typename M::element_type, 2>>);
    check_same_elements(span, view);
    check_same_elements(sw::to_mdspan<M>(view), view);
  }
}

TEST_CASE("slices and transposes keep their strides both ways") {
  const Matrix<md::layout_right> whole(numbers, 6, 8);
  const auto part = md::submdspan(whole, md::pair{1, 4}, md::strided_slice{2, 6, 2});
  check_same_elements(part, sw::make_view(part));
  const auto view = sw::make_view(whole).slice(0, 1, 3).slice(1, 2, 3, 2).permute({1, 0});
  check_same_elements(sw::to_mdspan<Strided>(view), view);
  check_same_elements(sw::to_mdspan<Matrix<md::layout_stride, long, const int>>(view), view);
}

TEST_CASE("strides that are never stepped along do not matter") {
  for (const auto& view :
       {sw::make_view(numbers, sw::Shape{1, 4}, {-7, 1}), sw::make_view(numbers, sw::Shape{4, 1}, {1, 0}),
        sw::make_view(numbers, sw::Shape{0, 4}, {0, 0})}) {
    check_same_elements(sw::to_mdspan<Strided>(view), view);
    check_same_elements(sw::to_mdspan<Matrix<md::layout_left>>(view), view);
  }
}

TEST_CASE("a scalar converts, and a constant mdspan gives a constant view") {
  using Scalar = md::mdspan<int, md::extents<int>>;
  CHECK(&sw::make_view(Scalar(numbers + 2))() == numbers + 2);
  CHECK(sw::to_mdspan<Scalar>(sw::make_view(numbers + 2, sw::Shape<>{})).data_handle() == numbers + 2);
  static_assert(sw::make_view(md::mdspan<int, md::extents<int, 2, 3, 4>>(numbers)).stride(0) == 12);
}

/// Row-major, with the rows upside down: the first element is not at the pointer.
struct Flipped {
  using element_type = int;
  using data_handle_type = int*;
  using reference = int&;
  static constexpr std::size_t rank() { return 2; }
  static constexpr bool is_always_strided() { return true; }
  int* data_handle() const { return numbers; }
  int extent(std::size_t dim) const { return dim == 0 ? 3 : 4; }
  int stride(std::size_t dim) const { return dim == 0 ? -4 : 1; }
  auto mapping() const {
    return [](int i, int j) { return (2 - i) * 4 + j; };
  }
  int& operator()(int i, int j) const { return numbers[mapping()(i, j)]; }
};

TEST_CASE("any type of that shape converts") { check_same_elements(Flipped{}, sw::make_view(Flipped{})); }

TEST_CASE("a view that the mdspan cannot describe is refused") {
  const auto view = sw::make_view(numbers, sw::Shape{3, 4});
  check_mentions(refusal<md::mdspan<int, md::extents<int, 3, 5>>>(view), {"(3, 4)", "extent 1 at 5"});
  check_mentions(refusal<Matrix<md::layout_left>>(view), {"strides (4, 1)", "(1, 3)", "layout_stride"});
  check_mentions(refusal<Strided>(sw::make_view(Flipped{})), {"(-4, 1)", "negative"});
  check_mentions(refusal<Strided>(sw::make_view(numbers, sw::Shape{3, 4}, {0, 1})), {"twice"});
  check_mentions(refusal<Strided>(sw::make_view(numbers, sw::Shape{3, 4}, {2, 1})), {"twice"});

  using Tiny = Matrix<md::layout_stride, std::int8_t>;
  CHECK(
      sw::to_mdspan<Tiny>(sw::make_view(numbers, sw::Shape{2, 2}, {125, 1})).mapping().required_span_size() ==
      127);
  check_mentions(refusal<Tiny, sw::LimitError>(sw::make_view(numbers, sw::Shape{2, 2}, {126, 1})),
                 {"ends at 127"});
  check_mentions(refusal<Tiny, sw::LimitError>(sw::make_view(numbers, sw::Shape{0, 128})), {"ends at 127"});
}

}  // namespace
