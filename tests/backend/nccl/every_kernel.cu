// SPDX-License-Identifier: MIT
// Instantiates the kernels for each kind of element and reduction, so that their machine code can be
// inspected.
#include <complex>
#include <shardwright/backend/nccl/backend.cuh>
#include <shardwright/kernels/cuda/conversions.cuh>
#include <shardwright/moe/cuda/heaviest.cuh>
#include <shardwright/moe/cuda/weigh_rows.cuh>
#include <shardwright/token_drop.hpp>

namespace sw = shardwright;
using sw::detail::Op;

template <class T, Op... Reduction>
void instantiate() {
  (sw::detail::cuda::Kernels<sw::detail::Arithmetic<T, Reduction, Reduction == Op::sum, false, true>>::run(
       {}, {}),
   ...);
}

template <class... Task>
void instantiate_tasks() {
  (sw::detail::cuda::enqueue({}, Task{}), ...);
}

void instantiate_token_drop() {
  using namespace sw::detail;
  instantiate_tasks<KeptIndices<const std::int32_t>, SampleTokens<std::int32_t>, SortTokens<std::int32_t>,
                    MoveTokens<std::int32_t, TokenAction::gather, Bytes<4>>,
                    MoveTokens<std::int32_t, TokenAction::add, float>,
                    MoveTokens<std::int64_t, TokenAction::add, __nv_bfloat16>,
                    GatherMask<std::int32_t, Bytes<1, 1>>, GatherMask<std::int32_t, Bytes<2, 2>>,
                    GatherMask<std::int64_t, Bytes<4, 4>>>();
}

void instantiate_rows() {
  using namespace sw::detail;
  instantiate_tasks<MoveRows, SumRows<float>, SumRows<sw::BFloat16>, WeighRows<float>, WeighRows<sw::Half>,
                    OneLaunch<Sequence<DropLightSlots, CountSlots<Index>>>>();
  instantiate_tasks<ScaleBlocks>();
  sw::detail::cuda::Kernels<Converting>::run({}, {});
}

void instantiate_all() {
  instantiate<float, Op::sum, Op::max>();
  instantiate<double, Op::sum>();
  instantiate<__half, Op::sum>();
  instantiate<__nv_bfloat16, Op::sum, Op::min>();
  instantiate<__nv_fp8_e4m3, Op::sum>();
  instantiate<std::int8_t, Op::sum, Op::product>();
  instantiate<std::int16_t, Op::sum>();
  instantiate<std::int64_t, Op::sum>();
  instantiate<std::complex<double>, Op::product>();
}
