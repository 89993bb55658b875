// SPDX-License-Identifier: MIT
// Every reduction that Python can ask for, as one set of kernels. The executors are so compiled once, and a
// schedule names its kernel by number.
#pragma once

#include <complex>
#include <shardwright/reshard.hpp>

#include "group.hpp"

namespace shardwright::python {

template <class... Reductions>
struct ReductionSet {
  using Kernels = detail::reshard::Kernels<Reductions...>;
  using Reshard = shardwright::Reshard<Device, Reductions...>;

  static int kernel_for(const detail::ElementType& type, detail::Op op) {
    const bool is_served[] = {serves(Reductions{}, type, op)...};
    const auto* const found = std::ranges::find(is_served, true);
    if (found == std::end(is_served))
      detail::fail<UsageError>({to_text(type), " cannot be reduced by ", to_text(op), "."});
    return detail::reshard::first_reducing_kernel + static_cast<int>(found - is_served);
  }

 private:
  template <class T, class Reduction>
  static bool serves(Reduce<T, Reduction>, const detail::ElementType& type, detail::Op op) {
    return type == detail::element_type<T> && combining_op(op) == combining_op(detail::op_of<Reduction>);
  }
};

template <class... T>
using ReductionsOf = ReductionSet<Reduce<T, Avg>..., Reduce<T, Max>..., Reduce<T, Min>...,
                                  Reduce<T, Product>..., Reduce<bool, Max>, Reduce<bool, Min>,
                                  Reduce<std::complex<float>, Avg>, Reduce<std::complex<double>, Avg>>;

using Reductions = ReductionsOf<float, BFloat16, Half, double, std::int64_t, std::int32_t, std::int16_t,
                                std::int8_t, std::uint8_t>;

}  // namespace shardwright::python
