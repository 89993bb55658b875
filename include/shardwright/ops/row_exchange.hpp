// SPDX-License-Identifier: MIT
// The all-to-all with stated counts: each call says how many rows go to each rank, and come from it.
#pragma once

#include <vector>

#include "shardwright/ops/collectives.hpp"

namespace shardwright {
namespace detail {

using Counts = std::span<const std::int64_t>;

template <class BackendType>
class RowCall : public Call<BackendType> {
 public:
  /// Ranks may prepare for different numbers of rows, so the signature has 0 there.
  RowCall(const BackendType& group, const Options& options, const Signature& name, const Dims& largest,
          const ElementType& type)
      : Call<BackendType>(group, options, name.of(type, largest.with(0, 0)),
                          plan(largest, type, group.rank(), group.size())),
        ranges_(2 * static_cast<std::size_t>(group.size())) {
    this->arguments.ranges = ranges_.data();
  }

  void check(const Buffer& in, Counts sent, const Buffer& out, Counts received,
             const Resources<typename BackendType::Stream>& with) {
    Refusal refusal(this->backend);
    this->take(with);
    lay_out("input", in, sent, range_sent_to);
    lay_out("output", out, received, range_received_from);
    const auto me = static_cast<std::size_t>(this->backend.rank());
    if (sent[me] != received[me])
      this->template refuse<ShapeError>(
          {"it sends itself ", sent[me], " rows, but expects ", received[me], "."});
    const Index width = this->signature.type.bytes;
    this->check_memory({{"input", in, width}}, {{"output", out, width}, this->workspace()});
    this->bind(in, out);
    refusal.dismiss();
  }

 private:
  static Schedule plan(const Dims& largest, const ElementType& type, int rank, int ranks) {
    Schedule schedule(rank, largest, largest, nullptr);
    for (int peer = 0; peer < ranks; ++peer)
      add_row_exchange(schedule, peer, input_buffer, largest, output_buffer, largest);
    schedule.end_round(ranks - 1);
    schedule.set_type(type);
    return schedule;
  }

  void lay_out(const char* name, const Buffer& buffer, Counts counts, int (*range_of)(int)) {
    const ArgumentChecks& call = *this;
    const Dims& largest = this->schedule.buffers[input_buffer].extents;
    if (buffer.extents.with(0, largest[0]) != largest)
      call.refuse<ShapeError>({"the ", name, " has shape ", buffer.extents,
                               ", but the call was prepared for rows like those of ", largest, "."});
    if (counts.size() != ranges_.size() / 2)
      call.refuse<ShapeError>({"the ", name, " has ", counts.size(), " counts. State one for each rank."});
    Index first = 0;
    int peer = 0;
    for (const Index count : counts) {
      if (count < 0 || count > largest[0])
        call.refuse<ShapeError>({"the ", name, "'s count for rank ", peer, " is ", count,
                                 ", but must be from 0 to ", largest[0], "."});
      if (count > buffer.extents[0] - first)
        call.refuse<ShapeError>(
            {"the ", name, "'s counts add up to more than its ", buffer.extents[0], " rows."});
      ranges_[static_cast<std::size_t>(range_of(peer++))] = {first, count};
      first += count;
    }
  }

  std::vector<RowRange> ranges_;
};

}  // namespace detail

/// A prepared all-to-all with stated counts; see `Redistribution` for lifetimes. Rows lie along dimension 0:
/// the first `sent[0]` of the input go to rank 0, and so on, and they arrive in the senders' order. Counts
/// are in host memory, and are read before the call returns. Rows past their sum are left alone.
template <class T, int Dims, class Device>
class RowExchange {
  static_assert(Dims >= 1, "all_to_all with stated counts needs a dimension of rows.");
  using Backend = typename Device::Backend;
  using With = Resources<typename Backend::Stream>;
  using A = detail::Arithmetic<T>;

 public:
  using Request = detail::Request<Backend, A>;

  RowExchange() = default;
  /// At most `largest.extent(0)` rows pass between this rank and any one other.
  RowExchange(const Device& mesh, const DynShape<Dims>& largest) {
    detail::is_element<T>();
    const detail::Dims extents = detail::dims_of(largest);
    detail::check_shape(extents, sizeof(T));
    call_ = std::make_shared<detail::RowCall<Backend>>(
        mesh.backend(), mesh.options(), "all_to_all with stated counts", extents, detail::element_type<T>);
  }
  RowExchange(RowExchange&&) noexcept = default;
  RowExchange& operator=(RowExchange&&) noexcept = default;

  std::int64_t workspace_bytes() const { return detail::prepared_state(call_).workspace_bytes; }

  void operator()(View<const T, Dims> in, detail::Counts sent, View<T, Dims> out, detail::Counts received,
                  const With& with = {}) {
    detail::prepared_state(call_).check(detail::buffer_of(in), sent, detail::buffer_of(out), received, with);
    call_->template run<A>();
  }

  Request start(View<const T, Dims> in, detail::Counts sent, View<T, Dims> out, detail::Counts received,
                const With& with = {}) {
    detail::prepared_state(call_).check(detail::buffer_of(in), sent, detail::buffer_of(out), received, with);
    return Request(call_);
  }

 private:
  std::shared_ptr<detail::RowCall<Backend>> call_;
};

template <class T, class Device, std::int64_t... E>
RowExchange<T, sizeof...(E), Device> prepare_all_to_all_counts(const Device& mesh,
                                                               const Shape<E...>& largest) {
  return {mesh, largest};
}

template <class Device, class T, int Dims>
void all_to_all(const Device& mesh, detail::Input<T, Dims> in, std::span<const std::int64_t> sent,
                View<T, Dims> out, std::span<const std::int64_t> received,
                const detail::ResourcesOf<Device>& with = {}) {
  const auto prepare = [&] {
    const detail::Dims largest = detail::dims_of(in).with(0, detail::greater(in.extent(0), out.extent(0)));
    return RowExchange<T, Dims, Device>(mesh.with_options(detail::one_shot(mesh.options(), with.workspace)),
                                        DynShape<Dims>(largest));
  };
  detail::or_refuse(mesh.backend(), prepare).start(in, sent, out, received, with).wait();
}

}  // namespace shardwright
