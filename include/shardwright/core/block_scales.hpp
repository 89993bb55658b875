// SPDX-License-Identifier: MIT
// The task that turns floats into 8-bit floats with a scale for each block, and back.
#pragma once

#include "shardwright/core/buffer.hpp"
#include "shardwright/core/conversion.hpp"
#include "shardwright/core/task.hpp"

namespace shardwright::detail {

/// A block has `rows` by `columns` elements of the last two dimensions; those at the ends may be smaller. A
/// float is its value times its block's scale.
struct ScaleBlocks {
  enum Array { floats, values, scales, arrays };

  /// One block. Its strides are in bytes.
  struct Block {
    std::byte* data[arrays];
    Index rows;
    Index columns;
  };

  bool quantizes = true;  ///< it writes the values and the scales; or else the floats
  Format float_format = Format::none;
  Format value_format = Format::none;
  int dims = 2;
  Index rows = 1;
  Index columns = 1;
  Index count = 0;  ///< of the blocks
  Index extent[max_dims] = {};
  std::byte* data[arrays] = {};
  Index stride[arrays][max_dims] = {};

  ScaleBlocks() = default;
  /// `block` has the tensor's dimensions, and is 1 in all but the last two.
  ScaleBlocks(bool to_fp8, const Dims& block, Format wide, const Buffer& of_floats, Format narrow,
              const Buffer& of_values, const Buffer& of_scales)
      : quantizes(to_fp8),
        float_format(wide),
        value_format(narrow),
        dims(static_cast<int>(greater(block.count, 2))),
        rows(block.count > 1 ? block[block.count - 2] : 1),
        columns(block[block.count - 1]),
        count(of_floats.extents.product() == 0 ? 0 : of_scales.extents.product()),
        extent{1},
        data{of_floats.data, of_values.data, of_scales.data} {
    for (int dim = 0, own = dims - block.count; dim < block.count; ++dim, ++own) {
      extent[own] = of_floats.extents[dim];
      if (extent[own] <= 1) continue;
      stride[floats][own] = of_floats.strides[dim] * width_of(wide);
      stride[values][own] = of_values.strides[dim];
      stride[scales][own] = of_scales.extents[dim] > 1 ? of_scales.strides[dim] * Index{sizeof(float)} : 0;
    }
  }

  SHARDWRIGHT_HOST_DEVICE Index row_stride(Array array) const { return stride[array][dims - 2]; }
  SHARDWRIGHT_HOST_DEVICE Index column_stride(Array array) const { return stride[array][dims - 1]; }

  SHARDWRIGHT_HOST_DEVICE Block block(Index number) const {
    Block found{{data[floats], data[values], data[scales]}, 1, 1};
    for (int dim = dims - 1; dim >= 0; --dim) {
      const Index side = dim == dims - 1 ? columns : dim == dims - 2 ? rows : 1;
      const Index blocks = ceil_div(extent[dim], side);
      const Index at = number % blocks;
      number /= blocks;
      found.data[floats] += at * side * stride[floats][dim];
      found.data[values] += at * side * stride[values][dim];
      found.data[scales] += at * stride[scales][dim];
      if (dim == dims - 1) found.columns = lesser(side, extent[dim] - at * side);
      if (dim == dims - 2) found.rows = lesser(side, extent[dim] - at * side);
    }
    return found;
  }

  /// It makes the block's largest magnitude, given as bits, the format's largest. It is never subnormal.
  SHARDWRIGHT_HOST_DEVICE float scale_for(std::int32_t largest) const {
    const float scale = quotient(bits_as<float>(largest), value_format == Format::e4m3 ? 448.0F : 57344.0F);
    return bits_as<float>(static_cast<std::int32_t>(greater(bits_as<std::int32_t>(scale), 1 << 23)));
  }
};

/// Magnitudes order as their bits do, and those above these are NaN.
inline constexpr std::int32_t infinity_bits = 0x7f800000;

}  // namespace shardwright::detail
