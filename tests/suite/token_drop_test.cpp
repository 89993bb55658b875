// SPDX-License-Identifier: MIT
// Token dropping: draws, sorts, moves, masks, the layer wrapper and the schedule.
#include <functional>
#include <shardwright/token_drop.hpp>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/device_data.hpp"
#include "support/random_layouts.hpp"
#include "support/reference_draw.hpp"

namespace {

using namespace testing;
using reference::Tokens;
using sw::Shape, sw::TokenOrder;
using Floats = std::vector<float>;

void on_one_rank(const std::function<void(const Line&)>& body) { harness::launch(sw::Mesh{1}, body); }

/// Bytes on the host and a copy of them in the back end's memory. A test changes the host's as a call should
/// change the back end's, so comparing them also finds a stray write.
class Mirror {
 public:
  Mirror(const Line& mesh, Index bytes)
      : mesh_(&mesh), host_(static_cast<std::size_t>(bytes)), memory_(mesh, Shape{bytes}, false) {}

  void upload() { write(*mesh_, memory_.local(), host_); }
  bool agrees() const {
    return host_.empty() ||
           std::memcmp(read(*mesh_, memory_.local()).data(), host_.data(), host_.size()) == 0;
  }

 protected:
  const Line* mesh_;
  std::vector<char> host_;
  sw::LocalTensor<char, 1, Line> memory_;
};

struct Placing {
  Dims strides;
  Index first = 0;
  Index elements = 0;
};

/// With random padding, direction, order of dimensions and alignment.
Placing random_placing(Dice& dice, const Dims& shape) {
  const bool plain = dice.roll(0, 2) == 0;
  const Index offset = plain ? 0 : dice.roll(0, 5);
  int order[] = {0, 1, 2, 3, 4};
  if (!plain && dice.roll(0, 2) == 0) std::swap(order[shape.count - 1], order[dice.roll(0, shape.count - 1)]);
  Placing placing{{shape.count}, offset, plain || dice.roll(0, 5) > 0 ? 1 : 2};
  for (int i = shape.count - 1; i >= 0; --i) {
    const int dim = order[i];
    const bool backwards = !plain && shape[dim] > 0 && dice.roll(0, 7) == 0;
    placing.strides[dim] = backwards ? -placing.elements : placing.elements;
    if (backwards) placing.first += (shape[dim] - 1) * placing.elements;
    placing.elements *= std::max<Index>(shape[dim], 1) + (plain ? 0 : dice.roll(0, 1));
  }
  placing.elements += offset;
  return placing;
}

template <class T, int Count>
class Array : public Mirror {
 public:
  sw::View<T, Count> expected;
  sw::View<T, Count> view;

  Array(const Line& mesh, Dice& dice, const Dims& shape)
      : Array(mesh, shape, random_placing(dice, shape), dice.roll(1, 100)) {}

  Array(const Line& mesh, const Dims& shape, const Placing& placing, int salt)
      : Mirror(mesh, placing.elements * Index{sizeof(T)}) {
    T* const values = reinterpret_cast<T*>(host_.data());
    for (Index i = 0; i < placing.elements; ++i)
      values[i] = static_cast<T>(static_cast<float>((i + salt) % 127));
    std::array<Index, Count> strides;
    std::copy_n(placing.strides.at, Count, strides.begin());
    const sw::DynShape<Count> extents(shape);
    expected = sw::View<T, Count>(values + placing.first, extents, strides);
    view = sw::View<T, Count>(reinterpret_cast<T*>(memory_.local().data()) + placing.first, extents, strides);
    upload();
  }
};

Tokens random_tokens(Dice& dice, int length, int count, bool ascending = false) {
  Tokens tokens = counting<std::int32_t>(length);
  for (int i = 0; i < count; ++i) std::swap(tokens.begin()[i], tokens.begin()[dice.roll(i, length - 1)]);
  tokens.resize(static_cast<std::size_t>(count));
  if (ascending) std::sort(tokens.begin(), tokens.end());
  return tokens;
}

template <class I>
void set_row(sw::View<I, 1> row, const Tokens& tokens) {
  for (Index i = 0; i < row.size(); ++i) row(i) = tokens.begin()[i];
}

// Draws.

TEST_CASE("Philox gives its published test vectors") {
  struct Known {
    reference::Block counter;
    std::uint64_t key;
    reference::Block block;
  };
  // From kat_vectors in Random123.
  const Known vectors[] = {{{0, 0, 0, 0}, 0, {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
                           {{~0U, ~0U, ~0U, ~0U}, ~0ULL, {0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}},
                           {{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344},
                            0x299f31d0a4093822,
                            {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}}};
  for (const Known& known : vectors) {
    std::uint64_t block[4];
    std::copy_n(known.counter.begin(), 4, block);
    sw::detail::Philox<sw::detail::OneLane>(known.key).scramble(block);
    for (std::size_t i = 0; i < 4; ++i) CHECK(static_cast<std::uint32_t>(block[i]) == known.block[i]);
    CHECK((reference::philox(known.counter, known.key) == known.block));
  }
}

/// With few tosses to an attempt, so that attempts are rejected.
void sample_hastily(const Line& mesh, const sw::TokenDraw& draw, int length,
                    sw::View<std::int32_t, 3> indices, int most_tosses) {
  using namespace sw::detail;
  auto task = sample_task(TokenCall<Line>("sample", mesh, {}), draw, length, indices);
  task.most_tosses = most_tosses;
  mesh.backend().perform(task, mesh.backend().default_stream());
}

template <class I>
void check_draw(const Line& mesh, Dice& dice, int length, int count, int most_tosses = 64) {
  const sw::TokenDraw draw{0x123456789abcdefU * static_cast<unsigned>(dice.roll(1, 99)), 0xfffffff0,
                           0xf0000000, 65534};
  const std::uint32_t side = length > 5000 ? 1 : 2;
  Array<I, 3> indices(mesh, dice, make_dims(side, side, count));
  if (most_tosses == 64) {
    sw::sample_kept_tokens(mesh, draw, length, indices.view);
  } else if constexpr (sizeof(I) == 4) {
    sample_hastily(mesh, draw, length, indices.view, most_tosses);
  }
  for (std::uint32_t i = 0; i < side * side; ++i) {
    const reference::DrawnRow row{draw.seed, 0xfffffff0, 0xf0000000 + i % side, 65534 + i / side};
    set_row(indices.expected.select(0, i / side).select(0, i % side),
            reference::draw(row, length, count, most_tosses));
  }
  CHECK_MESSAGE(indices.agrees(), count, " of ", length);
}

TEST_CASE("every back end draws the reference's tokens") {
  on_one_rank([](const Line& mesh) {
    Dice dice(1);
    for (const int length : {1, 2, 64, 128, 129, 197, 1100, 4096, 4097})
      for (const int count : {0, 1, dice.roll(1, length), length - 1, length})
        check_draw<std::int32_t>(mesh, dice, length, count);
    check_draw<std::int32_t>(mesh, dice, 0, 0);
    check_draw<std::int32_t>(mesh, dice, 100'003, 70'000);
    check_draw<std::int32_t>(mesh, dice, 260, 90, 1);
    check_draw<std::int32_t>(mesh, dice, 67'000, 5, 9);
    check_draw<std::int64_t>(mesh, dice, 3000, 2049);
  });
}

TEST_CASE("a draw is the same however the batch and the layers are split") {
  harness::launch(sw::Mesh{3}, [](const Line& mesh) {
    auto whole = filled(mesh, Shape{2, 6, 9}, 0);
    auto part = filled(mesh, Shape{2, 9}, 0);
    auto three = filled(mesh, Shape{1}, std::int64_t{3});
    const int first = 2 * mesh.rank();
    sw::sample_kept_tokens(mesh, {5, 7}, 300, whole.local());
    sw::sample_kept_tokens(mesh, {5, 4, first, 1, three.local().data()}, 300, part.local());
    CHECK(read(mesh, part.local()) == read(mesh, whole.local().select(0, 1).slice(0, first, 2)));
  });
}

// The emulator is too slow for this many rows. It draws the same tokens, as the tests above show.
#if !defined(__CUDACC__)
TEST_CASE("single positions and pairs pass a chi-square test, and a small bias does not") {
  on_one_rank([](const Line& mesh) {
    const int cases[][3] = {{7, 3, 64}, {100, 80, 64}, {600, 60, 64}, {260, 65, 1}};
    for (const auto& [length, count, most_tosses] : cases) {
      auto indices = filled(mesh, Shape{10, 10, 20, count}, 0);
      for (int step = 0; step < 10; ++step)
        sample_hastily(mesh, {2024, step}, length, indices.local().select(0, step), most_tosses);
      Tokens rows = read(mesh, indices.local());
      const auto measure = [&rows, n = length, k = count] {
        return reference::uniformity(rows, static_cast<std::size_t>(n), static_cast<std::size_t>(k));
      };
      const reference::Uniformity drawn = measure();
      CHECK(drawn.positions < 4);
      CHECK(drawn.pairs < 4);
      if (length != 600) continue;
      // One row in 33 becomes a run of neighbours: positions stay nearly level, and pairs do not.
      for (int row = 0; row < 60; ++row)
        std::iota(&rows.begin()[row * 60], &rows.begin()[row * 60 + 60], row % 10 * 60);
      CHECK(measure().pairs > 4);
      for (int row = 0; row < 2000; row += 10) rows.begin()[row * 60] = 0;
      CHECK(measure().positions > 4);
    }
  });
}
#endif

// Sorts.

template <class I>
void check_sort(const Line& mesh, Dice& dice, int length, int count, bool distinct) {
  const int rows = count > 5000 ? 1 : 2;
  Array<I, 2> indices(mesh, dice, make_dims(rows, count));
  std::vector<Tokens> sorted;
  for (int row = 0; row < rows; ++row) {
    Tokens& tokens = sorted.emplace_back(distinct ? random_tokens(dice, length, count) : Tokens());
    while (std::ssize(tokens) < count)
      tokens.push_back(tokens.empty() ? length - 1 : dice.roll(0, length - 1));
    set_row(indices.expected.select(0, row), tokens);
    std::sort(tokens.begin(), tokens.end());
  }
  indices.upload();
  sw::token_sort(mesh, length, indices.view);
  for (int row = 0; row < rows; ++row) set_row(indices.expected.select(0, row), sorted.begin()[row]);
  CHECK_MESSAGE(indices.agrees(), count, " of ", length);
}

TEST_CASE("token_sort takes rows of any length") {
  on_one_rank([](const Line& mesh) {
    auto three = holding(mesh, Shape{3}, Tokens{4095, 3, 2050});
    sw::token_sort(mesh, 4096, three.local());
    CHECK(read(mesh, three.local()) == Tokens{3, 2050, 4095});
    Dice dice(2);
    for (const int count : {0, 1, 33, 128, 129, 1024, 1025, 2049, 4097}) {
      check_sort<std::int32_t>(mesh, dice, count + dice.roll(0, 1) * 1000, count, true);
      check_sort<std::int32_t>(mesh, dice, count % 2 == 0 ? INT32_MAX : 256, count, false);
    }
    check_sort<std::int32_t>(mesh, dice, 70'001, 70'000, true);
    check_sort<std::int32_t>(mesh, dice, 200'000, 300, true);
  });
}

// Moves.

/// Has no arithmetic, and an awkward width.
struct Pixel {
  char red, green, blue;
  Pixel() = default;
  explicit Pixel(float value) : red(static_cast<char>(value)), green(1), blue(static_cast<char>(-value)) {}
};

template <class T, class I, TokenOrder Order>
struct MoveCase {
  int batch, length, count, channels;
  Array<I, 2> indices;
  Array<T, 3> all;
  Array<T, 3> kept;

  MoveCase(const Line& mesh, Dice& dice, int tokens, bool ascending)
      : batch(dice.roll(0, 15) == 0 ? 0 : dice.roll(1, 3)),
        length(tokens),
        count(dice.roll(0, length)),
        channels(dice.roll(0, 3) == 0   ? dice.roll(64, 330)
                 : dice.roll(0, 2) == 0 ? 8 * dice.roll(0, 9)
                                        : dice.roll(1, 7)),
        indices(mesh, dice, make_dims(batch, count)),
        all(mesh, dice, shape(length)),
        kept(mesh, dice, shape(count)) {
    for (int row = 0; row < batch; ++row)
      set_row(indices.expected.select(0, row), random_tokens(dice, length, count, ascending));
    indices.upload();
  }

  Dims shape(int tokens) const {
    return Order == TokenOrder::batch_first ? make_dims(batch, tokens, channels)
                                            : make_dims(tokens, batch, channels);
  }
  static T& at(sw::View<T, 3> view, int row, Index token, int channel) {
    return Order == TokenOrder::batch_first ? view(row, token, channel) : view(token, row, channel);
  }

  /// Applies `change(element of whole, element of part)` to the host's copies, and compares.
  void expect(const Array<T, 3>& whole, sw::View<T, 3> part, void (*change)(T&, T&)) {
    for (int row = 0; row < batch; ++row)
      for (int i = 0; i < count; ++i)
        for (int channel = 0; channel < channels; ++channel)
          change(at(whole.expected, row, indices.expected(row, i), channel), at(part, row, i, channel));
    REQUIRE((whole.agrees() && all.agrees() && kept.agrees() && indices.agrees()));
  }

  static void gather(T& whole, T& part) { part = whole; }
  static void scatter(T& whole, T& part) { whole = part; }
  static void add(T& whole, T& part) { whole = static_cast<T>(whole + part); }
  static void take(T& whole, T& part) { part = std::exchange(whole, T{}); }
};

template <class T, class I, TokenOrder Order>
void check_moves_in_place(const Line& mesh) {
  using Case = MoveCase<T, I, Order>;
  Dice dice(3);
  for (int i = 0; i < 100; ++i) {
    CAPTURE(i);
    Case made(mesh, dice, dice.roll(0, i % 25 == 4 ? 200 : 21), i % 5 == 4 || dice.roll(0, 1) == 0);
    const auto all = made.all.view;
    const auto kept = made.kept.view;
    const auto indices = made.indices.view;
    if (i % 5 == 0) {
      sw::gather_kept_tokens<Order>(mesh, all, indices, kept);
      made.expect(made.all, made.kept.expected, Case::gather);
    } else if (i % 5 == 1) {
      sw::scatter_kept_tokens<Order>(mesh, kept, indices, all);
      made.expect(made.all, made.kept.expected, Case::scatter);
    } else if (i % 5 == 2) {
      sw::scatter_kept_tokens_backward<Order>(mesh, all, indices, all, kept);
      made.expect(made.all, made.kept.expected, Case::take);
    } else if (i % 5 == 4) {
      const int dim = Order == TokenOrder::batch_first ? 1 : 0;
      sw::gather_kept_tokens<Order>(mesh, all, indices, all.slice(dim, 0, made.count));
      made.expect(made.all, made.all.expected, Case::gather);
    } else if constexpr (!std::same_as<T, Pixel>) {
      sw::gather_kept_tokens_backward<Order>(mesh, kept, indices, all);
      made.expect(made.all, made.kept.expected, Case::add);
    }
  }
}

TEST_CASE("moves of any element, width, alignment and strides write their tokens and nothing else") {
  on_one_rank([](const Line& mesh) {
    check_moves_in_place<float, std::int32_t, TokenOrder::batch_first>(mesh);
    check_moves_in_place<double, std::int64_t, TokenOrder::sequence_first>(mesh);
    check_moves_in_place<sw::BFloat16, std::int32_t, TokenOrder::batch_first>(mesh);
    check_moves_in_place<Pixel, std::int32_t, TokenOrder::batch_first>(mesh);
  });
}

TEST_CASE("moves into other memory leave their inputs as they are") {
  on_one_rank([](const Line& mesh) {
    using Case = MoveCase<float, std::int32_t, TokenOrder::batch_first>;
    Dice dice(4);
    for (int i = 0; i < 45; ++i) {
      CAPTURE(i);
      Case made(mesh, dice, dice.roll(0, 21), false);
      const Array<float, 3> out(mesh, dice, made.shape(made.length));
      for (int n = 0; n < out.view.size(); ++n) {
        const int at[] = {n / made.channels / made.length, n / made.channels % made.length,
                          n % made.channels};
        out.expected(at[0], at[1], at[2]) = made.all.expected(at[0], at[1], at[2]);
      }
      const auto indices = made.indices.view;
      if (i % 3 == 0) sw::scatter_kept_tokens(mesh, made.all.view, made.kept.view, indices, out.view);
      if (i % 3 == 1) sw::gather_kept_tokens_backward(mesh, made.all.view, made.kept.view, indices, out.view);
      if (i % 3 == 2)
        sw::scatter_kept_tokens_backward(mesh, made.all.view, indices, out.view, made.kept.view);
      made.expect(out, made.kept.expected, i % 3 == 0 ? Case::scatter : i % 3 == 1 ? Case::add : Case::take);
    }
  });
}

#if !defined(__CUDACC__)
TEST_CASE("moves too large for the cache") {
  on_one_rank([](const Line& mesh) {
    Dice dice(5);
    for (const int channels : {67, 1024}) {
      const int count = static_cast<int>(sw::detail::host::Tuning::stream_from_bytes) / 4 / channels + 1;
      const Tokens tokens = random_tokens(dice, count + 9, count);
      const auto array = [&](int length, int salt) {
        const Dims shape = make_dims(1, length, channels);
        return Array<float, 3>(mesh, shape, {shape.dense_strides(), salt, shape.product() + 20}, salt);
      };
      const auto all = array(count + 9, 0);
      const auto kept = array(count, 3);
      const auto spread = array(count + 9, 16);
      auto indices = holding(mesh, Shape{1, count}, tokens);
      sw::gather_kept_tokens(mesh, all.view, indices.local(), kept.view);
      sw::scatter_kept_tokens(mesh, kept.view, indices.local(), spread.view);
      for (int i = 0; i < count; ++i) {
        const int token = tokens.begin()[i];
        std::copy_n(&all.expected(0, token, 0), channels, &kept.expected(0, i, 0));
        std::copy_n(&all.expected(0, token, 0), channels, &spread.expected(0, token, 0));
      }
      CHECK((kept.agrees() && spread.agrees()));
    }
  });
}
#endif

TEST_CASE("offsets past 32 bits") {
  on_one_rank([](const Line& mesh) {
    // Only the last token is touched, so it alone has memory.
    constexpr Index stride = (Index{1} << 32) + 4;
    auto memory = filled(mesh, Shape{2}, 0.0F);
    auto* const first =
        reinterpret_cast<float*>(reinterpret_cast<Index>(memory.local().data()) + 2 * stride * 4);
    const auto tokens = sw::make_view(first, Shape{1, 3, 2}, {0, -stride, 1});
    auto kept = holding(mesh, Shape{1, 2, 2}, Floats{5, 6, 0, 0});
    auto last = filled(mesh, Shape{1, 1}, 2);
    sw::scatter_kept_tokens(mesh, kept.local().slice(1, 0, 1), last.local(), tokens);
    sw::gather_kept_tokens(mesh, tokens, last.local(), kept.local().slice(1, 1, 1));
    CHECK(read(mesh, memory.local()) == Floats{5, 6});
    CHECK(read(mesh, kept.local()) == Floats{5, 6, 5, 6});
  });
}

// Masks.

template <class T, class I>
void check_masks(const Line& mesh) {
  Dice dice(6);
  for (int i = 0; i < 32; ++i) {
    CAPTURE(i);
    const int most = i < 29 ? 3 : 1;  // the last are single, but have rows of over 512 bytes
    const int layers = dice.roll(1, 2), batch = dice.roll(1, most), heads = dice.roll(1, most);
    const int least = i < 29 ? 0 : 512 / static_cast<int>(sizeof(T));
    const int length = least + dice.roll(2, 40), count = dice.roll(least, length);
    const int narrow = dice.roll(0, 3);  // the queries' or the keys' dimension is broadcast, if 2 or 3
    Dims shape = make_dims(i % 2 == 0 ? batch : 1, i % 3 == 0 ? 1 : heads, length, length);
    Dims kept_shape = make_dims(layers, batch, heads, count, count);
    if (narrow >= 2) shape[narrow] = 1;
    if (narrow >= 2 && i % 4 < 2) kept_shape[narrow + 1] = 1;
    const Array<T, 4> mask(mesh, dice, shape);
    const Array<T, 5> kept(mesh, dice, kept_shape);
    const Array<I, 3> indices(mesh, dice, make_dims(layers, batch, count));
    sw::bert_sample_tokens(mesh, {9}, mask.view, indices.view, kept.view);

    for (std::uint32_t layer = 0; std::cmp_less(layer, layers); ++layer)
      for (std::uint32_t row = 0; std::cmp_less(row, batch); ++row)
        set_row(indices.expected.select(0, layer).select(0, row),
                reference::draw({9, 0, row, layer}, length, count));
    for (Dims at{5}; kept_shape.product() > 0;) {
      kept.expected(at[0], at[1], at[2], at[3], at[4]) =
          mask.expected(at[1] % shape[0], at[2] % shape[1], indices.expected(at[0], at[1], at[3]) % shape[2],
                        indices.expected(at[0], at[1], at[4]) % shape[3]);
      if (!next_position(at, kept_shape)) break;
    }
    REQUIRE((indices.agrees() && kept.agrees() && mask.agrees()));
  }
}

TEST_CASE("each layer gets the mask of its own tokens, with any heads and broadcasting") {
  on_one_rank([](const Line& mesh) {
    check_masks<float, std::int32_t>(mesh);
    check_masks<sw::Half, std::int64_t>(mesh);
    check_masks<char, std::int32_t>(mesh);
    check_masks<Pixel, std::int32_t>(mesh);
  });
}

TEST_CASE("the corner of a causal mask is the mask of any sorted tokens") {
  on_one_rank([](const Line& mesh) {
    Floats causal;
    for (int i = 0; i < 81; ++i) causal.push_back(i % 9 <= i / 9 ? 1 : 0);
    auto mask = holding(mesh, Shape{1, 1, 9, 9}, causal);
    auto indices = filled(mesh, Shape{1, 3}, 0);
    auto picked = filled(mesh, Shape{1, 1, 3, 3}, -1.0F);
    const auto corner = sw::gpt_sample_tokens(mesh, {4}, mask.local(), indices.local());
    CHECK(read(mesh, indices.local()) == reference::draw({4, 0, 0, 0}, 9, 3));
    CHECK((corner.shape() == Shape{1, 1, 3, 3} && corner.data() == mask.local().data() &&
           corner.stride(2) == 9));
    sw::gather_kept_mask(mesh, mask.local(), indices.local(), picked.local());
    CHECK(read(mesh, picked.local()) == Floats{1, 0, 0, 1, 1, 0, 1, 1, 1});
    CHECK(sw::gpt_sample_tokens(mesh, {4}, mask.local().slice(2, 0, 1), indices.local()).shape() ==
          Shape{1, 1, 1, 3});
  });
}

// The wrapper, and errors.

/// Four tokens of one channel, of which two are kept.
struct Small {
  const Line& mesh;
  sw::LocalTensor<float, 3, Line> memory = holding(mesh, Shape{1, 8, 1}, counting<float>(8, 1));
  sw::LocalTensor<std::int32_t, 2, Line> index_memory = holding(mesh, Shape{1, 4}, Tokens{1, 3, 0, 0});
  sw::View<float, 3> tokens = memory.local().slice(1, 1, 4);
  sw::View<float, 3> kept = memory.local().slice(1, 6, 2);
  sw::View<std::int32_t, 2> indices = index_memory.local().slice(1, 0, 2);

  Floats values() { return read(mesh, memory.local()); }
  /// A GPU reports bad data only after the kernel has run.
  std::string error(const Tokens& row, const std::function<void()>& call) {
    write(mesh, indices, row);
    return error_of<sw::UsageError>([&] {
      call();
      values();
      mesh.check();
    });
  }
};

TEST_CASE("a layer runs on the kept tokens, or on all as they are") {
  on_one_rank([](const Line& mesh) {
    Small small{mesh};
    auto tens = filled(mesh, Shape{1, 4, 1}, 10.0F);
    auto every = holding(mesh, Shape{1, 4}, Tokens{0, 1, 2, 3});
    const float* seen = nullptr;
    const auto add_ten = [&](sw::View<float, 3> tokens) {
      const Index count = tokens.extent(1);
      sw::gather_kept_tokens_backward(mesh, tens.local().slice(1, 0, count), every.local().slice(1, 0, count),
                                      tokens);
      seen = tokens.data();
    };
    sw::run_on_kept_tokens(mesh, small.indices, small.tokens, small.kept, add_ten);
    CHECK(small.values() == Floats{1, 2, 13, 4, 15, 6, 13, 15});
    auto spare = filled(mesh, Shape{1, 4, 1}, 0.0F);
    sw::run_on_kept_tokens(mesh, every.local(), small.tokens, spare.local(), add_ten);
    CHECK(small.values() == Floats{1, 12, 23, 14, 25, 6, 13, 15});
    CHECK(seen == small.tokens.data());
    check_mentions(
        small.error({3, 1},
                    [&] { sw::run_on_kept_tokens(mesh, small.indices, small.tokens, small.kept, add_ten); }),
        {"run_on_kept_tokens", "index 1 of row 0", "must ascend"});
  });
}

TEST_CASE("an index out of range is an error and no stray write, and the mesh goes on") {
  on_one_rank([](const Line& mesh) {
    Small s{mesh};
    auto mask = filled(mesh, Shape{1, 1, 4, 4}, 0.0F);
    auto out = filled(mesh, Shape{1, 1, 2, 2}, 7.0F);
    const auto other = sw::make_view(out.local().data(), Shape{1, 4, 1});
    const std::pair<const char*, std::function<void()>> calls[] = {
        {"gather_kept_tokens:", [&] { sw::gather_kept_tokens(mesh, s.tokens, s.indices, s.kept); }},
        {"scatter_kept_tokens:", [&] { sw::scatter_kept_tokens(mesh, s.kept, s.indices, s.tokens); }},
        {"gather_kept_tokens_backward:",
         [&] { sw::gather_kept_tokens_backward(mesh, s.kept, s.indices, s.tokens); }},
        {"scatter_kept_tokens_backward:",
         [&] { sw::scatter_kept_tokens_backward(mesh, s.tokens, s.indices, s.tokens, s.kept); }},
        {"gather_kept_mask:", [&] { sw::gather_kept_mask(mesh, mask.local(), s.indices, out.local()); }},
        {"token_sort:", [&] { sw::token_sort(mesh, 4, s.indices); }}};
    for (const auto& [name, call] : calls) {
      check_mentions(s.error({4, 4}, call), {name, "index 4 at", "of row 0", "sequence of 4 tokens"});
      check_mentions(s.error({-1, -1}, call), {name, "index -1 at"});
      CHECK(s.values() == counting<float>(8, 1));
      CHECK(read(mesh, out.local()) == Floats(4, 7));
    }
    check_mentions(
        s.error({0, INT32_MAX}, [&] { sw::scatter_kept_tokens(mesh, s.tokens, s.kept, s.indices, other); }),
        {"index 2147483647 at position 1"});
    if (std::same_as<harness::Backend, sw::detail::threads::Backend>)
      CHECK(read(mesh, other) == Floats(4, 7));
    Tokens many = counting<std::int32_t>(4200);
    many[4100] = -5;
    auto long_row = holding(mesh, Shape{4200}, many);
    check_mentions(s.error({0, 1}, [&] { sw::token_sort(mesh, 4200, long_row.local()); }),
                   {"index -5 at position 4100"});
    CHECK(s.error({3, 0}, calls[0].second) == "nothing was thrown");
    CHECK(read(mesh, s.kept) == Floats{5, 2});
  });
}

TEST_CASE("a repeated index can be gathered, and is an error wherever tokens are written through it") {
  on_one_rank([](const Line& mesh) {
    Small s{mesh};
    CHECK(s.error({2, 2}, [&] { sw::gather_kept_tokens(mesh, s.tokens, s.indices, s.kept); }) ==
          "nothing was thrown");
    CHECK(read(mesh, s.kept) == Floats{4, 4});
    const std::function<void()> calls[] = {
        [&] { sw::scatter_kept_tokens(mesh, s.kept, s.indices, s.tokens); },
        [&] { sw::gather_kept_tokens_backward(mesh, s.kept, s.indices, s.tokens); },
        [&] { sw::scatter_kept_tokens_backward(mesh, s.tokens, s.indices, s.tokens, s.kept); }};
    for (const auto& call : calls) check_mentions(s.error({2, 2}, call), {"index 2 occurs twice in row 0"});
    check_mentions(
        s.error({2, 1}, [&] { sw::gather_kept_tokens(mesh, s.tokens, s.indices, s.tokens.slice(1, 0, 2)); }),
        {"must ascend"});

    // Far apart in the row, and past the first window of tokens that a kernel marks.
    auto tokens = filled(mesh, Shape{2, 140'000, 1}, 0.0F);
    auto kept = filled(mesh, Shape{2, 3, 1}, 1.0F);
    auto indices = holding(mesh, Shape{2, 3}, Tokens{131'077, 5, 32'773, 139'999, 0, 139'999});
    check_mentions(
        s.error({0, 0},
                [&] { sw::scatter_kept_tokens(mesh, kept.local(), indices.local(), tokens.local()); }),
        {"index 139999 occurs twice in row 1"});
  });
}

TEST_CASE("arguments that cannot be right are refused before anything runs") {
  on_one_rank([](const Line& mesh) {
    Small s{mesh};
    auto mask = filled(mesh, Shape{2, 2, 4, 4}, 0.0F);
    auto out = filled(mesh, Shape{1, 2, 2, 2}, 0.0F);
    auto minus_one = filled(mesh, Shape{1}, std::int64_t{-1});
    const auto one_row = mask.local().slice(0, 0, 1);
    const auto shape_error = [](const std::function<void()>& call) { return error_of<sw::ShapeError>(call); };
    const auto usage_error = [](const std::function<void()>& call) { return error_of<sw::UsageError>(call); };
    const auto limit_error = [](const std::function<void()>& call) { return error_of<sw::LimitError>(call); };
    const auto sample = [&](sw::TokenDraw draw, Index length) {
      return [&mesh, &s, draw, length] { sw::sample_kept_tokens(mesh, draw, length, s.indices); };
    };
    const auto gather = [&](sw::View<float, 3> tokens, sw::View<float, 3> kept) {
      return [&mesh, &s, tokens, kept] { sw::gather_kept_tokens(mesh, tokens, s.indices, kept); };
    };
    const auto bert = [&](sw::View<float, 4> whole, sw::View<float, 4> kept) {
      return [&mesh, &s, whole, kept] { sw::bert_sample_tokens(mesh, {}, whole, s.indices, kept); };
    };
    check_mentions(shape_error(sample({}, 1)),
                   {"sample_kept_tokens, rank 0", "cannot keep 2 tokens of a sequence of 1"});
    check_mentions(shape_error(sample({}, -4)), {"length is -4"});
    check_mentions(limit_error(sample({}, Index{1} << 31)), {"2147483648 tokens"});
    check_mentions(usage_error(sample({0, -1}, 4)), {"step is -1"});
    check_mentions(limit_error(sample({0, Index{1} << 32}, 4)), {"step is 4294967296"});
    check_mentions(limit_error(sample({0, 0, INT64_MAX}, 4)), {"first_row"});
    check_mentions(limit_error(sample({0, 0, 0, 65536}, 4)), {"first_layer"});
    check_mentions(s.error({1, 3}, sample({0, 0, 0, 0, minus_one.local().data()}, 4)), {"step_offset of -1"});
    check_mentions(shape_error(gather(s.tokens.slice(1, 0, 1), s.kept)), {"cannot keep 2"});
    check_mentions(shape_error(gather(s.tokens, s.kept.slice(1, 0, 1))), {"(1, 1, 1)", "need (1, 2, 1)"});
    check_mentions(shape_error(gather(s.tokens.permute({1, 0, 2}), s.kept)), {"batch-first", "need 4 rows"});
    check_mentions(usage_error(gather(s.tokens, s.tokens.slice(1, 1, 2))),
                   {"kept tokens and the tokens overlap"});
    check_mentions(usage_error(gather(s.tokens, sw::make_view(s.kept.data(), Shape{1, 2, 1}, {0, 0, 0}))),
                   {"two elements in one place"});
    check_mentions(usage_error(gather(sw::make_view<float>(nullptr, Shape{1, 4, 1}), s.kept)),
                   {"null pointer"});
    check_mentions(shape_error([&] { sw::scatter_kept_tokens(mesh, s.kept, s.kept, s.indices, s.tokens); }),
                   {"the input has (1, 2, 1)"});
    check_mentions(usage_error([&] {
                     sw::scatter_kept_tokens(mesh, s.memory.local().slice(1, 0, 4), s.kept, s.indices,
                                             s.tokens);
                   }),
                   {"output and the input overlap"});
    check_mentions(shape_error(bert(mask.local(), out.local())), {"(2, 2, 4, 4)", "(1 or 1, heads"});
    check_mentions(shape_error(bert(one_row.slice(2, 0, 3), out.local())), {"(1, 2, 3, 4)"});
    check_mentions(shape_error(bert(one_row, out.local().slice(1, 0, 1))), {"need (1, 2, 2, 2)"});
    check_mentions(shape_error(bert(one_row, out.local().slice(2, 0, 1))), {"need (1, 2, 2, 2)"});
    check_mentions(shape_error([&] { s.indices.select(0, 1); }), {"do not fit dimension 0"});
    CHECK(s.values() == counting<float>(8, 1));
    CHECK(read(mesh, s.indices) == Tokens{1, 3});
  });
}

TEST_CASE("no call allocates, and on a GPU all are captured in a graph that draws anew") {
  on_one_rank([](const Line& mesh) {
    auto tokens = holding(mesh, Shape{1, 50, 1}, counting<float>(50));
    auto out = filled(mesh, Shape{1, 50, 1}, 0.0F);
    auto kept = filled(mesh, Shape{1, 4, 1}, 0.0F);
    auto mask = holding(mesh, Shape{1, 1, 1, 50}, counting<float>(50));
    auto kept_mask = filled(mesh, Shape{1, 1, 1, 4}, 0.0F);
    auto indices = filled(mesh, Shape{1, 4}, 0);
    auto step = filled(mesh, Shape{1}, std::int64_t{0});
    const sw::TokenDraw draw{.seed = 8, .step_offset = step.local().data()};
    sw::Resources<harness::Backend::Stream> with;
    const auto run = [&] {
      sw::bert_sample_tokens(mesh, draw, mask.local(), indices.local(), kept_mask.local(), with);
      sw::token_sort(mesh, 50, indices.local(), with);
      sw::scatter_kept_tokens_backward(mesh, tokens.local(), indices.local(), out.local(), kept.local(),
                                       with);
      sw::gather_kept_tokens_backward(mesh, kept.local(), indices.local(), out.local(), with);
      sw::run_on_kept_tokens(
          mesh, indices.local(), out.local(), kept.local(), [](sw::View<float, 3>) {}, with);
    };
    const auto check_step = [&](std::uint32_t number) {
      const Tokens drawn = reference::draw({8, number, 0, 0}, 50, 4);
      CHECK(read(mesh, kept.local()) == Floats(drawn.begin(), drawn.end()));
      CHECK(read(mesh, kept_mask.local()) == Floats(drawn.begin(), drawn.end()));
      CHECK(read(mesh, out.local()) == counting<float>(50));
    };
    const long before = allocations;
    run();
    CHECK(allocations == before);
    check_step(0);
#if defined(__CUDACC__)
    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    with.stream = stream;
    write(mesh, step.local(), std::vector<std::int64_t>{1});
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    run();
    ok(cudaStreamEndCapture(stream, &graph));
    ok(cudaGraphInstantiate(&replay, graph));
    check_step(0);
    for (const std::uint32_t number : {1U, 2U}) {
      write(mesh, step.local(), std::vector<std::int64_t>(1, number));
      ok(cudaGraphLaunch(replay, stream));
      testing::synchronize(mesh, stream);
      check_step(number);
    }
    ok(cudaGraphExecDestroy(replay));
    ok(cudaGraphDestroy(graph));
    ok(cudaStreamDestroy(stream));
#endif
  });
}

// The schedule.

TEST_CASE("the schedule never rounds down to no tokens, and counts layer-tokens") {
  constexpr sw::TokenSchedule schedule{.min_kept = 8, .max_kept = 100, .ramp_steps = 10, .multiple = 16};
  static_assert(schedule.kept(0) == 16 && schedule.kept(10) == 96 && schedule.kept(12) == 100);
  CHECK(schedule.kept(0) == 16);
  CHECK(schedule.kept(INT64_MAX) == 100);
  CHECK(sw::TokenSchedule{1, 5, 3, INT64_MAX}.kept(0) == 5);

  const sw::TokenSchedule::Model model{.batch = 2, .layers = 3, .dropping_layers = 1};
  CHECK(schedule.layer_tokens(model, 0) == 0);
  CHECK(schedule.layer_tokens(model, 4) == 2 * (16 + 16 + 16 + 32 + 4 * 200));
  CHECK(schedule.layer_tokens(model, 4) + schedule.layer_tokens(model, 16, 4) ==
        schedule.layer_tokens(model, 20));
  CHECK(schedule.layer_tokens(model, 1'000'000'000'000, 12) == 600'000'000'000'000);
  CHECK(sw::TokenSchedule{1, 3, Index{1} << 40}.layer_tokens({1, 1, 1}, Index{1} << 40) == Index{3} << 39);
  check_mentions(error_of<sw::LimitError>([&] { schedule.layer_tokens(model, INT64_MAX); }), {"64 bits"});
  check_mentions(error_of<sw::UsageError>([&] { schedule.layer_tokens({1, 2, 3}, 1); }),
                 {"dropping_layers 3"});
  check_mentions(error_of<sw::UsageError>([&] { schedule.layer_tokens(model, 1, -1); }), {"step is -1"});
  check_mentions(error_of<sw::UsageError>([] { sw::TokenSchedule{9, 8, 1}.kept(0); }), {"min_kept 9"});
}

}  // namespace
