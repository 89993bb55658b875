// SPDX-License-Identifier: MIT
// Prints a digest of the bits of every kind of arithmetic that the library does, on awkward values. It makes
// its inputs from integers, so its output must not depend on flags, on the processor, or on its argument,
// which is the widest vector that it may use. tests/compile/flags_test.py compares.
#include <bit>
#include <complex>
#include <cstdio>
#include <random>
#include <shardwright/moe.hpp>
#include <shardwright/reshard.hpp>
#include <shardwright/token_drop.hpp>

namespace {

namespace sw = shardwright;
using Device = sw::threads::DeviceMesh<sw::Mesh<3>>;
using sw::Shape, sw::make_view;

constexpr int columns = 235;  // so that a row ends in blocks of every size

template <class T>
struct RealOf {
  using Type = T;
};
template <class T>
struct RealOf<std::complex<T>> {
  using Type = T;
};

/// The bits of a float type.
template <class Real>
struct Format {
  static constexpr int fraction_bits = sizeof(Real) == 8              ? 52
                                       : sizeof(Real) == 4            ? 23
                                       : std::same_as<Real, sw::Half> ? 10
                                                                      : 7;
  static constexpr std::uint64_t sign = std::uint64_t{1} << (8 * sizeof(Real) - 1);
  static constexpr std::uint64_t fraction = (std::uint64_t{1} << fraction_bits) - 1;
  static constexpr std::uint64_t infinity = sign - 1 - fraction;
};

/// Mostly numbers near 1, and among them zeros of both signs, subnormals, infinities and NaNs.
template <class T>
std::vector<T> awkward(int count, int seed) {
  using Real = typename RealOf<T>::Type;
  using F = Format<Real>;
  std::mt19937_64 random(static_cast<unsigned>(seed));
  std::vector<T> values(static_cast<std::size_t>(count));
  auto* const bytes = reinterpret_cast<std::byte*>(values.data());
  for (std::size_t at = 0; at < values.size() * sizeof(T); at += sizeof(Real)) {
    const std::uint64_t near_one = (F::infinity >> 1 & F::infinity) + (random() & (4 * F::fraction + 3));
    const std::uint64_t sizes[] = {0, random() & F::fraction, F::infinity, F::infinity | F::fraction};
    const std::uint64_t kind = at / sizeof(T) % 8;  // ranks have zeros, and subnormals, in the same places
    const std::uint64_t roll = kind < 2 ? kind : random() % 24;
    const std::uint64_t bits = (roll < 4 ? sizes[roll] : near_one) | (random() & F::sign);
    std::memcpy(bytes + at, &bits, sizeof(Real));
  }
  return values;
}

/// All NaNs count as one: which operand's a sum passes on is the compiler's choice.
template <class T>
void print(const Device& mesh, const char* name, const std::vector<T>& values) {
  using Real = typename RealOf<T>::Type;
  using F = Format<Real>;
  std::uint64_t digest = 0;
  for (std::size_t at = 0; at < values.size() * sizeof(T); at += sizeof(Real)) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, reinterpret_cast<const std::byte*>(values.data()) + at, sizeof(Real));
    const volatile std::uint64_t size = bits & ~F::sign;
    digest = (std::rotl(digest, 29) ^ (size > F::infinity ? F::sign - 1 : bits)) * 0x9e3779b97f4a7c15U;
  }
  if (mesh.rank() == 0)
    std::printf("%s, %zu bytes with %d bits of fraction: %016llx\n", name, sizeof(T), F::fraction_bits,
                static_cast<unsigned long long>(digest));
}

template <class T, class Op>
void reduce(const Device& mesh, const char* name) {
  std::vector<T> values = awkward<T>(6 * columns, mesh.rank());
  const auto all = make_view(values.data(), Shape{2, 3 * columns});
  sw::all_reduce<Op>(mesh, all.select(0, 0));
  sw::all_reduce<Op>(mesh, all.select(0, 1).slice(0, 0, columns, 3));
  print(mesh, name, values);
}

template <class T>
void reductions(const Device& mesh) {
  reduce<T, sw::Avg>(mesh, "Avg");
  reduce<T, sw::Product>(mesh, "Product");
  if constexpr (std::same_as<T, typename RealOf<T>::Type>) {
    reduce<T, sw::Max>(mesh, "Max");
    reduce<T, sw::Min>(mesh, "Min");
  }
}

template <class To>
void conversion(const Device& mesh) {
  const std::vector<float> values = awkward<float>(columns, 3);
  std::vector<To> one_by_one;
  std::vector<float> back;
  for (const float& value : values) back.push_back(one_by_one.emplace_back(value));
  print(mesh, "constructor", one_by_one);
  print(mesh, "conversion to float", back);

  const sw::DynLayout everywhere({3}, {sw::Replicate{}}, {0, 1, 2});
  sw::ReshardList list;
  list.add("x", {columns}, sw::DynElement::of<float>(), everywhere, everywhere, sw::DynElement::of<To>());
  std::vector<To> converted(columns);
  const std::vector<sw::DynView> inputs{make_view(values.data(), Shape{columns})};
  const std::vector<sw::DynView> outputs{make_view(converted.data(), Shape{columns})};
  sw::prepare_reshard(mesh, list)(inputs, outputs);
  print(mesh, "reshard", converted);
}

/// Sums that are scaled and added to the output, in vectors and by elements, and the way through 8-bit
/// floats.
void scaling(const Device& mesh) {
  const sw::DynLayout terms({3}, {sw::PartialOf<sw::Avg>{}});
  const sw::DynLayout whole({3}, {sw::Replicate{}});
  const sw::DynElement floats = sw::DynElement::of<float>();
  const sw::DynElement halves = sw::DynElement::of<sw::Half>();
  const std::vector<sw::Half> given = awkward<sw::Half>(columns, mesh.rank());
  std::vector<float> narrow = awkward<float>(columns, 7);
  std::vector<double> wide = awkward<double>(columns, 8);
  std::vector<sw::Float8E4M3> values(columns);
  std::vector<float> scales(columns / 5);
  const auto view = [](auto& all) { return sw::DynView(make_view(all.data(), Shape{all.size()})); };
  sw::ReshardList there;
  there.add("narrow", {columns}, halves, terms, whole, floats, {0.3, true});
  there.add("wide", {columns}, halves, terms, whole, sw::DynElement::of<double>(), {0.3, true});
  there.add("scaled", {columns}, halves, terms, whole, sw::DynElement::of<sw::Float8E4M3>(), {.block = {5}});
  sw::prepare_reshard<sw::Reduce<sw::Half, sw::Avg>>(mesh, there)(
      {view(given), view(given), view(given)}, {view(narrow), view(wide), view(values), view(scales)});
  print(mesh, "scaled sum", narrow);
  print(mesh, "scaled sum", wide);
  print(mesh, "scales", scales);
  sw::ReshardList back;
  back.add("scaled", {columns}, sw::DynElement::of<sw::Float8E4M3>(), whole, whole, floats, {.block = {5}});
  sw::prepare_reshard(mesh, back)({view(values), view(scales)}, {view(narrow)});
  print(mesh, "from 8 bits", narrow);
}

template <class T>
void weighted_sums(const Device& mesh) {
  constexpr int tokens = 40;
  constexpr int top_k = 4;
  std::vector<T> values = awkward<T>(tokens * columns, mesh.rank());
  const std::vector<float> weights = awkward<float>(tokens * top_k, 4 + mesh.rank());
  std::vector<int> ids(weights.size());
  for (std::size_t slot = 0; slot < ids.size(); ++slot) ids[slot] = static_cast<int>(slot * slot % 7 % 6);
  const auto token_view = make_view(values.data(), Shape{tokens, columns});
  const auto weight_view = make_view(weights.data(), Shape{tokens, top_k});
  auto router =
      sw::moe::prepare_router(mesh, {6, top_k, tokens, columns * sizeof(T), sw::moe::Keep::heaviest, 100});
  sw::LocalTensor<T, 2, Device> rows(mesh, {router.max_rows(), columns});
  router.route(make_view(ids.data(), Shape{tokens, top_k}), weight_view);
  router.dispatch(token_view, rows.local());
  router.combine(rows.local(), weight_view, token_view);
  print(mesh, "combine", values);

  // Finite values, since one NaN would hide the order of a whole row's sum.
  std::vector<T> gradients(values.size());
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = gradients[i] =
        T(std::bit_cast<float>(0x3f000000U + static_cast<unsigned>(i * 2654435761U % 0x2000000U)));
  router.dispatch(token_view, rows.local());
  sw::LocalTensor<T, 2, Device> row_gradients(mesh, {router.max_rows(), columns});
  std::vector<float> weight_gradients(weights.size());
  router.combine_backward(make_view(gradients.data(), Shape{tokens, columns}), rows.local(), weight_view,
                          row_gradients.local(), make_view(weight_gradients.data(), Shape{tokens, top_k}));
  print(mesh, "combine_backward", weight_gradients);
}

void token_gradients(const Device& mesh) {
  std::vector<float> gradient = awkward<float>(2 * columns, 5);
  const std::vector<float> kept = awkward<float>(columns, 6);
  const int index = 0;
  sw::gather_kept_tokens_backward(mesh, make_view(kept.data(), Shape{1, 1, columns}),
                                  make_view(&index, Shape{1, 1}),
                                  make_view(gradient.data(), Shape{1, 1, columns}, {1, 1, 2}));
  print(mesh, "gather_kept_tokens_backward", gradient);
}

}  // namespace

int main(int argc, char** argv) {
  int& width = sw::detail::host::chosen_vector_bytes;
  if (argc > 1 && std::atoi(argv[1]) > width) return 77;
  if (argc > 1) width = std::atoi(argv[1]);
  sw::threads::launch(sw::Mesh<3>{}, [](const Device& mesh) {
    reduce<float, sw::Sum>(mesh, "Sum");
    reduce<sw::BFloat16, sw::Sum>(mesh, "Sum");
    reduce<std::complex<float>, sw::Sum>(mesh, "Sum");
    reductions<float>(mesh);
    reductions<double>(mesh);
    reductions<sw::Half>(mesh);
    reductions<sw::BFloat16>(mesh);
    reductions<std::complex<float>>(mesh);
    conversion<sw::Half>(mesh);
    conversion<sw::BFloat16>(mesh);
    scaling(mesh);
    weighted_sums<float>(mesh);
    weighted_sums<sw::BFloat16>(mesh);
    token_gradients(mesh);
  });
  return 0;
}
