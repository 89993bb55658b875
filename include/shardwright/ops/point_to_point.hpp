// SPDX-License-Identifier: MIT
// Sends and receives between two ranks, while the others stay out. Those from one rank to another match in
// the order in which they are started, on whichever mesh of the connection. A send is complete only once its
// receive has been started, so ranks that send to one another start both before they wait for either.
#pragma once

#include "shardwright/ops/prepared.hpp"

namespace shardwright {
namespace detail {

/// A call of a pair, on either of its ranks. That is `rank` of the `ranks` of the caller's mesh.
template <class BackendType>
class PairCall : public Call<BackendType, typename BackendType::PairExecution> {
 public:
  [[gnu::cold]] PairCall(const BackendType& pair, const Options& options, const Dims& largest,
                         const ElementType& type, int rank, int ranks)
      : Call<BackendType, typename BackendType::PairExecution>(
            pair, options,
            Signature("send and recv from % to %", pair.member(0), pair.member(1)).of(type, largest),
            plan(pair.rank(), largest, type, nullptr)),
        largest_(largest) {
    this->arena.reserve(32 << 10);
    this->name_rank(rank, ranks);
  }

  template <class T, int DimCount>
  void check(const View<T, DimCount>& view, const Resources<typename BackendType::Stream>& with) {
    Refusal refusal(this->backend);
    this->take(with);
    if (!this->is_bound() || !is_buffer_of(view, this->buffers[own_buffer()]))
      check_and_bind(buffer_of(view));
    refusal.dismiss();
  }

 private:
  int own_buffer() const { return this->schedule.rank == 0 ? input_buffer : output_buffer; }

  /// It is a broadcast in which the root wants nothing.
  static Schedule plan(int rank, const Dims& shape, const ElementType& type, Arena* arena) {
    const Dims none = shape.with(0, 0);
    Schedule schedule(rank, rank == 0 ? shape : none, rank == 0 ? none : shape, arena);
    const Region from = schedule.add_region(input_buffer, Box::whole(shape));
    const Region into = schedule.add_region(output_buffer, Box::whole(shape));
    if (shape.product() > 0 && rank == 0) schedule.all_sends.push_back({1, shape.product(), from, into});
    if (shape.product() > 0 && rank == 1) {
      schedule.add_receive(shape.product(), into, Combine::copy);
      schedule.add_source(0, from);
    }
    schedule.end_round(1);
    schedule.form = Form::broadcast;
    schedule.shape = shape;
    schedule.set_type(type);
    return schedule;
  }

  [[gnu::noinline]] void check_and_bind(const Buffer& own) {
    this->unbind();
    const Dims& shape = own.extents;
    for (int dim = 0; dim < shape.count; ++dim)
      if (shape[dim] > largest_[dim])
        this->template refuse<ShapeError>(
            {"shape ", shape, " exceeds ", largest_, ", the largest that the call was prepared for."});
    const ElementType type = this->signature.type;
    const Buffer none{nullptr, shape.with(0, 0), shape.dense_strides()};
    const bool sends = own_buffer() == input_buffer;
    this->check_memory({{"input", sends ? own : none, type.bytes}},
                       {{"output", sends ? none : own, type.bytes}, this->workspace()});
    if (shape != this->signature.shape) {
      const int rank = this->schedule.rank;
      this->execution.unload();
      this->schedule = {};
      this->arena.reset();
      this->schedule = plan(rank, shape, type, &this->arena);
      this->signature.shape = shape;
      this->execution.load(this->schedule);
    }
    this->bind(sends ? own : none, sends ? none : own);
  }

  Dims largest_;
};

/// A prepared send if `T` is const, and otherwise a receive; see `Redistribution` for lifetimes.
template <class T, int DimCount, class BackendType>
class PreparedPair {
  using With = Resources<typename BackendType::Stream>;
  using A = Arithmetic<std::remove_const_t<T>>;

 public:
  using Request = detail::Request<BackendType, A, typename BackendType::PairExecution>;

  PreparedPair() = default;
  explicit PreparedPair(std::shared_ptr<PairCall<BackendType>> call) : call_(std::move(call)) {}
  PreparedPair(PreparedPair&&) noexcept = default;
  PreparedPair& operator=(PreparedPair&&) noexcept = default;

  std::int64_t workspace_bytes() const { return prepared_state(call_).workspace_bytes; }

  /// The view may have any shape that is nowhere larger than the call's, but the same as the peer's.
  void operator()(View<T, DimCount> view, const With& with = {}) {
    prepared_state(call_).check(view, with);
    call_->template run<A>();
    if constexpr (BackendType::stream_ordered) call_->execution.enqueue_group();
  }
  Request start(View<T, DimCount> view, const With& with = {}) {
    prepared_state(call_).check(view, with);
    return Request(call_);
  }

  template <class... Argument>
    requires HasTensor<Argument...>
  void operator()(Argument&&...) {
    refuse_tensor<Argument...>();
  }

 private:
  std::shared_ptr<PairCall<BackendType>> call_;
};

template <class Device>
using PairBackend = decltype(std::declval<const typename Device::Backend&>().pair(0, 1));

/// `T` is const for a send.
template <class T, class Device>
auto plan_pair(const Device& mesh, const Options& options, const Dims& shape, int peer) {
  constexpr bool sends = std::is_const_v<T>;
  is_element<T>();
  check_shape(shape, sizeof(T));
  if (peer < 0 || peer >= mesh.size() || peer == mesh.rank())
    fail<UsageError>({sends ? "send" : "recv", ", rank ", mesh.rank(), " of ", mesh.size(), ": the peer is ",
                      peer, ", but must be another rank of this mesh."});
  return with_memory_limit([&] {
    return std::make_shared<PairCall<PairBackend<Device>>>(
        mesh.backend().pair(sends ? mesh.rank() : peer, sends ? peer : mesh.rank()), options, shape,
        element_type<T>, mesh.rank(), mesh.size());
  });
}

template <class T, int DimCount, class Device>
void run_pair(const Device& mesh, View<T, DimCount> view, int peer, const ResourcesOf<Device>& with) {
  const Dims shape = dims_of(view);
  PreparedPair<T, DimCount, PairBackend<Device>> call(
      one_shot_call(mesh, {&call_kind<View<T, DimCount>, Device>, shape, peer}, with.workspace,
                    [&](const Options& options) { return plan_pair<T>(mesh, options, shape, peer); }));
  run_to_end<typename Device::Backend>(call, view, with);
}

}  // namespace detail

/// What `prepare_send` and `prepare_recv` return: `call(view)`, `call.start(view)` and `workspace_bytes()`.
template <class T, int Dims, class Device>
using Sender = detail::PreparedPair<const T, Dims, detail::PairBackend<Device>>;
template <class T, int Dims, class Device>
using Receiver = detail::PreparedPair<T, Dims, detail::PairBackend<Device>>;

/// For tensors of up to the `largest` shape. Neither this nor `prepare_recv` waits for any rank.
template <class T, class Device, std::int64_t... E>
Sender<T, sizeof...(E), Device> prepare_send(const Device& mesh, const Shape<E...>& largest, int to) {
  return Sender<T, sizeof...(E), Device>(
      detail::plan_pair<const T>(mesh, mesh.options(), detail::dims_of(largest), to));
}
template <class T, class Device, std::int64_t... E>
Receiver<T, sizeof...(E), Device> prepare_recv(const Device& mesh, const Shape<E...>& largest, int from) {
  return Receiver<T, sizeof...(E), Device>(
      detail::plan_pair<T>(mesh, mesh.options(), detail::dims_of(largest), from));
}

/// Returns once rank `to` has come for the tensor, and its memory may be used again.
template <class Device, class T, int Dims>
void send(const Device& mesh, View<T, Dims> tensor, int to, const detail::ResourcesOf<Device>& with = {}) {
  detail::run_pair(mesh, View<const T, Dims>(tensor), to, with);
}
template <class Device, class T, int Dims>
void recv(const Device& mesh, View<T, Dims> tensor, int from, const detail::ResourcesOf<Device>& with = {}) {
  static_assert(!std::is_const_v<T>, "recv writes to its view, so the elements cannot be const.");
  detail::run_pair(mesh, tensor, from, with);
}

}  // namespace shardwright
