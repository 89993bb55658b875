// SPDX-License-Identifier: MIT
// Conversions between float types, on the calling thread. Rows go through a tile of floats, so the code grows
// with the number of types, and not with that of their pairs.
#pragma once

#include <array>

#include "shardwright/core/block_scales.hpp"
#include "shardwright/kernels/host/kernels.hpp"

#if !defined(__CUDA_ARCH__)  // nvcc's pass for the device refuses the vector types, even in host code
namespace shardwright::detail::host {

using RowTargets = std::span<std::byte* const>;

#define SHARDWRIGHT_EACH_WIDTH "shardwright/kernels/host/float_rows.inc"
#include "shardwright/kernels/host/each_width.inc"

/// Elements of one format at equal distances.
struct FloatRow {
  Format format;
  std::byte* data;
  Index stride;

  bool is_dense() const { return stride == width_of(format); }
  bool has_floats() const { return format == Format::float32 && is_dense(); }
};

/// Up to `capacity` floats, in the first cache.
class FloatTile {
 public:
  static constexpr Index capacity = 512;

  FloatRow row() { return {Format::float32, floats_, sizeof(float)}; }

  /// Whether `convert` takes these, with nothing to add.
  static bool takes_one_pass(Format from, Format to) {
    return from == Format::float32 || to == Format::float32 ||
           (from != to && width_of(from) == 2 && width_of(to) == 2);
  }

  /// Writes the row, plus the floats at `earlier` unless that is null, to dense rows.
  [[gnu::noinline]] void convert(FloatRow from, const std::byte* earlier, Format format, RowTargets to,
                                 Index count, Stores stores) {
    const auto run = [&]<class From, class To>(From, To) {
      with_lines([&](auto lines) { convert_row<From, To>(lines, from.data, earlier, to, count, stores); });
    };
    if (!from.is_dense()) {
      copy_row({from.format, packed_, width_of(from.format)}, from, count);
      from.data = packed_;
    }
    if (format == Format::float32) return with_format(from.format, [&](auto value) { run(value, 0.0F); });
    if (from.format == Format::float32) return with_format(format, [&](auto value) { run(0.0F, value); });
    format == Format::float16 ? run(BFloat16(), Half()) : run(Half(), BFloat16());
  }
  /// The same to a row of any stride.
  void convert(const FloatRow& from, const std::byte* earlier, const FloatRow& to, Index count,
               Stores stores = Stores::cached) {
    std::byte* const place = to.is_dense() ? to.data : unpacked_;
    convert(from, earlier, to.format, {&place, 1}, count, to.is_dense() ? stores : Stores::cached);
    if (!to.is_dense()) copy_row(to, {to.format, place, width_of(to.format)}, count);
  }

  /// Writes the sum of two dense rows of 16-bit floats to dense rows of floats.
  [[gnu::noinline]] static void add(const FloatRow& first, const FloatRow& second, RowTargets to, Index count,
                                    Stores stores) {
    const auto run = [&]<class T>(T) {
      with_lines(
          [&](auto lines) { convert_row<T, float, T>(lines, second.data, first.data, to, count, stores); });
    };
    first.format == Format::float16 ? run(Half()) : run(BFloat16());
  }

  void scale(Index count, float divisor, float factor) {
    with_lines([&](auto lines) { scale_row(lines, floats_, count, divisor, factor); });
  }
  std::int32_t largest(Index count) {
    std::int32_t most = 0;
    with_lines([&](auto lines) { most = largest_in_row(lines, floats_, count); });
    return most;
  }

 private:
  [[gnu::noinline]] static void copy_row(const FloatRow& to, const FloatRow& from, Index count) {
    with_format(to.format, [&]<class T>(T) {
      copy_pieces<sizeof(T)>(to.data, to.stride, from.data, from.stride, count);
    });
  }

  alignas(line_bytes) std::byte unpacked_[capacity * sizeof(double)];
  alignas(line_bytes) std::byte floats_[capacity * sizeof(float)];
  alignas(line_bytes) std::byte packed_[capacity * sizeof(double)];
};

/// One plane of a job.
class Converter {
 public:
  Converter(const Job& job, Operands operands) : job_(job), rule_(job.conversion), operands_(operands) {}

  void run(const Plane& plane) {
    const KeepSubnormals subnormals(true);
    if (job_.sources == 0) return fill(plane);
    has_dense_targets_ =
        dense_along(operands_.subspan(sources()), 0, job_.width) && job_.targets <= most_targets;
    const bool is_dense =
        has_dense_targets_ && dense_along(operands_.first(sources()), 0, width_of(rule_.from));
    // Rows whose elements lie apart may share lines with the next ones.
    const Index strip = is_dense ? plane.columns : 64;
    const bool streams = plane.stream && is_dense && plane.columns * job_.width >= short_row_bytes;
    const bool is_unscaled = job_.divisor == 1 && !rule_.scales();
    const bool is_plain = job_.sources == 1 && is_unscaled;
    adds_first_two_ = job_.sources >= 2 && is_dense && width_of(rule_.from) == 2 &&
                      rule_.reduction == Op::sum && !rule_.has_doubles();
    takes_one_pass_ =
        is_plain ? FloatTile::takes_one_pass(rule_.from, rule_.to)
                 : adds_first_two_ && job_.sources == 2 && is_unscaled && rule_.to == Format::float32;
    const Index most = takes_one_pass_ ? strip : FloatTile::capacity;
    const bool has_vectors = rule_.has_doubles()
                                 ? takes_one_pass_ || (is_plain && rule_.from != Format::float64)
                                 : rule_.reduction == Op::sum;
    for (Index first = 0; first < plane.columns; first += strip) {
      const Index end = lesser(first + strip, plane.columns);
      for (row_ = 0; row_ < plane.rows; ++row_) {
        for (column_ = first; column_ < end;) {
          const Index to_line = streams ? -address_of(row(job_.sources).data) & (line_bytes - 1) : 0;
          const Index count = lesser(end - column_, to_line >= job_.width ? to_line / job_.width : most);
          has_vectors ? convert(count, streams && to_line == 0) : convert_each(count);
          column_ += count;
        }
      }
    }
  }

 private:
  static constexpr int most_targets = 64;  // of one pass
  static constexpr int the_tile = -1;      // in place of a term

  std::size_t sources() const { return static_cast<std::size_t>(job_.sources); }
  FloatRow row(int operand) const {
    const Operand& own = operands_[static_cast<std::size_t>(operand)];
    return {operand < job_.sources ? rule_.from : rule_.to, row_of(own, row_) + column_ * own.stride[0],
            own.stride[0]};
  }

  void fill(const Plane& plane) const {
    if (rule_.accumulates) return;
    with_format(rule_.to, [&]<class T>(T) {
      fill_plane(static_cast<T>(identity<float>(job_.combine == Combine::one)), operands_, plane);
    });
  }

  void convert(Index count, bool streams) {
    const Stores reads = streams ? Stores::in_place : Stores::cached;
    const Stores writes = streams && !rule_.accumulates ? Stores::streamed : reads;
    const bool scales = job_.divisor != 1 || rule_.factor != 1;
    const int terms = job_.sources + (rule_.accumulates ? 1 : 0);
    if (takes_one_pass_) return write(job_.sources - 1, nullptr, count, writes);
    const std::byte* total = nullptr;
    for (int term = adds_first_two_ ? 1 : 0; term < terms; ++term) {
      const bool is_scaled = scales && term == job_.sources - 1;
      if (term == terms - 1 && !is_scaled && rule_.to == Format::float32 && has_dense_targets_)
        return write(term, total, count, writes);
      const bool is_in_place = term == 0 && terms > 1 && !is_scaled && row(0).has_floats();
      if (std::byte* const tile = tile_.row().data; !is_in_place)
        read(term, total, Format::float32, {&tile, 1}, count, reads);
      total = (is_in_place ? row(0) : tile_.row()).data;
      if (is_scaled) tile_.scale(count, static_cast<float>(job_.divisor), static_cast<float>(rule_.factor));
    }
    write(the_tile, nullptr, count, writes);
  }

  FloatRow row_of_term(int term) { return term == the_tile ? tile_.row() : row(term); }

  /// The term plus all before it, whose total is at `earlier` unless it adds the first two itself.
  void read(int term, const std::byte* earlier, Format format, RowTargets to, Index count, Stores stores) {
    term == 1 && adds_first_two_ ? FloatTile::add(row(0), row(1), to, count, stores)
                                 : tile_.convert(row_of_term(term), earlier, format, to, count, stores);
  }

  void write(int term, const std::byte* earlier, Index count, Stores stores) {
    std::byte* targets[most_targets];
    for (int i = 0; i < job_.targets; ++i)
      has_dense_targets_ ? void(targets[i] = row(job_.sources + i).data)
                         : tile_.convert(row_of_term(term), earlier, row(job_.sources + i), count);
    if (has_dense_targets_)
      read(term, earlier, rule_.to, {targets, static_cast<std::size_t>(job_.targets)}, count, stores);
  }

  [[gnu::noinline]] void convert_each(Index count) const {
    for (Index i = 0; i < count; ++i) {
      const double total =
          converted_total(rule_, job_.sources, job_.divisor, [&](int operand, Format format) {
            return with_format(format, [&]<class T>(T value) -> double {
              std::memcpy(&value, row(operand).data + i * row(operand).stride, sizeof(T));
              return static_cast<Accumulator<T>>(value);
            });
          });
      with_format(rule_.to, [&]<class T>(T) {
        const T result = rounded_to<T>(total);
        for (int operand = job_.sources; operand < job_.sources + job_.targets; ++operand)
          std::memcpy(row(operand).data + i * row(operand).stride, &result, sizeof(T));
      });
    }
  }

  const Job& job_;
  const Conversion& rule_;
  Operands operands_;
  bool has_dense_targets_ = false;
  bool adds_first_two_ = false;
  bool takes_one_pass_ = false;
  Index row_ = 0;
  Index column_ = 0;
  FloatTile tile_;
};

template <std::same_as<Converting> A>
[[gnu::noinline]] void convert_plane(A, const Job& job, Operands operands, const Plane& plane) {
  Converter(job, operands).run(plane);
}

template <std::same_as<ScaleBlocks> Task>
void perform(Processor, const Task& task) {
  FloatTile tile;
  for (Index number = 0; number < task.count; ++number) {
    const ScaleBlocks::Block block = task.block(number);
    const auto for_rows = [&](const auto& visit) {
      for (Index row = 0; row < block.rows; ++row) {
        for (Index column = 0; column < block.columns; column += FloatTile::capacity) {
          const auto in = [&](ScaleBlocks::Array array, Format format) {
            const Index stride = task.column_stride(array);
            return FloatRow{format, block.data[array] + row * task.row_stride(array) + column * stride,
                            stride};
          };
          const FloatRow floats = in(Task::floats, task.float_format);
          const FloatRow values = in(Task::values, task.value_format);
          const Index count = lesser(FloatTile::capacity, block.columns - column);
          tile.convert(task.quantizes ? floats : values, nullptr, tile.row(), count);
          visit(task.quantizes ? values : floats, count);
        }
      }
    };
    float& scale = *reinterpret_cast<float*>(block.data[Task::scales]);
    if (task.quantizes) {
      Index largest = 0;
      for_rows([&](const FloatRow&, Index count) { largest = greater(largest, tile.largest(count)); });
      scale = task.scale_for(static_cast<std::int32_t>(largest));
    }
    for_rows([&](const FloatRow& to, Index count) {
      task.quantizes ? tile.scale(count, scale, 1) : tile.scale(count, 1, scale);
      tile.convert(tile.row(), nullptr, to, count);
    });
  }
}

}  // namespace shardwright::detail::host
#endif
