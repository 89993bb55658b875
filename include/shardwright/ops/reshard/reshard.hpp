// SPDX-License-Identifier: MIT
// Moving many tensors at once, each between two meshes of one group.
#pragma once

#include "shardwright/ops/barrier.hpp"
#include "shardwright/ops/reshard/agreement.hpp"
#include "shardwright/ops/reshard/program.hpp"

namespace shardwright {

/// The same on every rank.
struct ReshardConfig {
  /// `workspace_bytes()` is at most this.
  std::int64_t workspace_budget = std::int64_t{64} << 20;
  /// For each rank of the group, any number that ranks of one host share. If empty, what the back end knows:
  /// MPI finds its hosts, and the others take all ranks to share one.
  std::vector<int> hosts = {};
  /// Sums each host's terms first, in order, and then the hosts' sums, so that fewer bytes cross. That rounds
  /// once more, so the bits differ from Direct's; they are the same on every run and every replica.
  bool sum_within_hosts = false;
};

/// Names a reduction that a reshard's Partial sources need, since kernels come from types.
template <class T, class Reduction = Sum>
struct Reduce {};

namespace detail::reshard {

/// A call's inputs or outputs: any array of DynView, or a list in braces.
struct Views : std::span<const DynView> {
  Views() = default;
  Views(std::initializer_list<DynView> views) : std::span<const DynView>(views.begin(), views.size()) {}
  template <class Array>
    requires std::convertible_to<const Array&, std::span<const DynView>>
  Views(const Array& views) : std::span<const DynView>(views) {}
};

template <class Named>
struct Reducer {
  static_assert(!std::same_as<Named, Named>,
                "prepare_reshard: its template arguments are Reduce<T> or Reduce<T, Op>.");
  using A = Arithmetic<std::byte>;
  static bool serves(const Crossing&);
};
template <class T, class Reduction>
struct Reducer<Reduce<T, Reduction>> {
  using A = typename ReductionArithmetic<T, Reduction>::Type;
  static bool serves(const Crossing& crossing) {
    return crossing.source_type == element_type<T> && crossing.needs().reduction == A::reduction &&
           (A::averages || !crossing.needs().averages);
  }
};

template <class Device, class... Reductions>
class State {
  using Backend = typename Device::Backend;
  using With = Resources<typename Backend::Stream>;
  using Bytes = Arithmetic<std::byte>;

 public:
  Index workspace_bytes = 0;
  Index bytes_between_hosts = 0;

  State(const Device& group, const ReshardList& list, const ReshardConfig& config)
      : backend_(group.backend()) {
    Network network{config.hosts.empty() ? known_hosts() : config.hosts, config.sum_within_hosts};
    const std::uint64_t digest = agree_on(group, read(list, config, network));
    check(config, network);
    Options options = group.options();
    options.own_workspace = true;
    const std::string name = text({"reshard of ", Inside::of(list).size(), " tensors, list ", digest >> 1});
    gate_ = std::make_unique<Call<Backend>>(backend_, options, Signature{name, {}},
                                            barrier_schedule(group.rank(), group.size()), Capacity{});

    // Half of the budget is for bundles, and half for the executor that exchanges them.
    options.own_workspace = false;
    options.staging_bytes = lesser(options.staging_bytes, config.workspace_budget / 2);
    program_ = std::make_unique<Program>(std::move(network), group.rank(), int{sizeof...(Reductions)},
                                         piece_bytes(options), config.workspace_budget / 2);
    for (std::size_t i = 0; i < parts_.size(); ++i)
      if (!program_->add(parts_[i]))
        fail<UsageError>({"prepare_reshard: tensor \"", names_[i], "\" does not fit a workspace budget of ",
                          config.workspace_budget, " bytes. It needs ", 2 * program_->refused_bytes,
                          " or more."});
    prepare_calls(name, options);
    if (group.options().own_workspace)
      workspace_ = backend_.allocate(workspace_bytes, workspace_alignment, false);
  }

  void run(std::span<const DynView> inputs, std::span<const DynView> outputs, With with) {
    Refusal refusal(backend_);

    std::byte* const workspace =
        pick_workspace(with.workspace, workspace_.data(), workspace_bytes, [&](const std::string& words) {
          fail<UsageError>({"reshard, rank ", backend_.rank(), ": ", words});
        });
    with.workspace = {workspace, static_cast<std::size_t>(workspace_bytes)};
    if (ports_.check(backend_.rank(), inputs, outputs, with.workspace))
      for (Bundle& bundle : program_->bundles) bundle.bind(ports_, workspace);
    refusal.dismiss();

    // No rank gets past this until all have checked all their tensors.
    const Buffer none{nullptr, {1}, {1}};
    const Arguments meeting{{none, none}, gate_->workspace.data()};
    gate_->template run<Bytes>(meeting, with);
    for (Bundle& bundle : program_->bundles)
      for (Bundle::Step& step : bundle.steps) run_step(bundle, step, with);
    for (std::size_t i = 0; i < calls_.size(); ++i) {
      const Single& single = program_->singles[i];
      const Arguments arguments{
          {single.adapt(ports_.buffer(single.part->input)), single.adapt(ports_.buffer(single.part->output))},
          calls_[i].choose_workspace(with.workspace)};
      if (single.part->reduction < 0) calls_[i].template run<Bytes>(arguments, with);
      with_reduction(single.part->reduction,
                     [&](auto a) { calls_[i].template run<decltype(a)>(arguments, with); });
    }
  }

 private:
  template <class Work>
  static void with_reduction([[maybe_unused]] int number, [[maybe_unused]] const Work& work) {
    ((number-- == 0 ? work(typename Reducer<Reductions>::A()) : void()), ...);
  }

  std::vector<int> known_hosts() const {
    if constexpr (requires { backend_.hosts(); })
      return backend_.hosts();
    else
      return std::vector<int>(static_cast<std::size_t>(backend_.size()));
  }

  /// Host back ends keep a bundle in cache; a GPU's takes all that it may.
  Index piece_bytes(const Options& options) const {
    if constexpr (requires { backend_.piece_bytes(options); })
      return backend_.piece_bytes(options);
    else
      return requires { Backend::one_address_space; } ? 512 << 10 : INT64_MAX;
  }

  /// Returns what ranks must agree on.
  std::vector<std::string> read(const ReshardList& list, const ReshardConfig& config,
                                const Network& network) {
    std::vector<std::string> lines{
        text({"a budget of ", config.workspace_budget, " bytes",
              config.sum_within_hosts ? ", sums within hosts" : "", " and the hosts"})};
    for (const int host : network.hosts) lines[0] += text({" ", host});
    for (const auto& entry : Inside::of(list)) {
      for (const Crossing& crossing : entry.parts) {
        lines.push_back(text({"tensor \"", entry.name, "\", ", describe(crossing)}));
        parts_.push_back({crossing, ports_.add(false, entry.name,
                                               crossing.from.local_dims(crossing.shape, backend_.rank()),
                                               crossing.source_type)});
        names_.push_back(entry.name);
      }
    }
    auto part = parts_.begin();
    for (const auto& entry : Inside::of(list)) {
      const Crossing& first = entry.parts[0];
      const int output = ports_.add(
          true, entry.name, first.to.local_dims(first.target_shape, backend_.rank()), first.target_type);
      for (std::size_t i = 0; i < entry.parts.size(); ++i) (part++)->output = output;
    }
    return lines;
  }

  /// Ranks have agreed, so they all refuse alike.
  void check(const ReshardConfig& config, const Network& network) {
    if (std::ssize(network.hosts) != backend_.size())
      fail<UsageError>({"ReshardConfig: hosts has ", network.hosts.size(), " entries, but the group has ",
                        backend_.size(), " ranks."});
    const Index least = Index{1024} * backend_.size();
    if (config.workspace_budget < least)
      fail<UsageError>({"ReshardConfig: workspace_budget is ", config.workspace_budget, ", but ",
                        backend_.size(), " ranks need ", least, " bytes or more."});
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      const Crossing& crossing = parts_[i].crossing;
      const int highest =
          std::max(std::ranges::max(crossing.from.ranks), std::ranges::max(crossing.to.ranks));
      if (highest >= backend_.size())
        fail<UsageError>({"prepare_reshard: a mesh of tensor \"", names_[i], "\" has rank ", highest,
                          ", but the group has ", backend_.size(), " ranks."});
      if (crossing.terms() == 1) continue;
      const bool serves[] = {Reducer<Reductions>::serves(crossing)..., true};
      parts_[i].reduction = static_cast<int>(std::ranges::find(serves, true) - serves);
      if (parts_[i].reduction == int{sizeof...(Reductions)})
        fail<UsageError>({"prepare_reshard: tensor \"", names_[i], "\" has a Partial source of ",
                          to_text(crossing.source_type), ". Name its reduction: prepare_reshard<Reduce<T, ",
                          to_text(crossing.needs().averages ? Op::avg : crossing.needs().reduction),
                          ">>(...)."});
    }
  }

  void prepare_calls(const std::string& name, Options options) {
    bytes_between_hosts = program_->bytes_between_hosts;
    Index longest = 0;
    for (Bundle& bundle : program_->bundles) {
      bundle.reserve();
      bundle_bytes_ = greater(bundle_bytes_, bundle.workspace_bytes());
      for (const Bundle::Step& step : bundle.steps)
        longest = std::max({longest, std::ranges::max(step.sent), std::ranges::max(step.received)});
    }
    exchange_ = std::make_unique<RowCall<Backend>>(backend_, options, make_dims(longest),
                                                   element_type<std::byte>, false);
    exchange_->signature.call = name;
    workspace_bytes = bundle_bytes_ + exchange_->workspace_bytes;

    options.native_collectives = false;  // they may refuse a strided view, after earlier tensors were written
    for (Single& single : program_->singles) {
      const Signature signature{
          text({name, ", tensor \"", names_[static_cast<std::size_t>(single.part - parts_.data())], "\""}),
          single.shape};
      const Capacity capacity{single.part->reduction < 0 ? 1 : single.part->crossing.source_type.bytes};
      workspace_bytes =
          greater(workspace_bytes,
                  calls_.emplace_back(backend_, options, signature, std::move(single.schedule), capacity)
                      .workspace_bytes);
    }
  }

  void run_step(const Bundle& bundle, Bundle::Step& step, const With& with) {
    const typename Backend::Stream stream = gate_->stream_or_default(with.stream);
    const auto launch = [&](auto a, JobList& jobs) {
      if (jobs.size() > 0) backend_.template launch<decltype(a)>(jobs.batch(0, jobs.size()), stream);
    };
    for (const NarrowFloats& task : step.narrow_first) backend_.perform(task, stream);
    launch(Bytes(), step.pack);
    if (step.travels) {
      std::byte* const workspace = with.workspace.data();
      exchange_->template run<Bytes>(
          exchange_->check_dense(bundle.outbox(workspace), step.sent, bundle.inbox(step, workspace),
                                 step.received,
                                 with.workspace.subspan(static_cast<std::size_t>(bundle_bytes_))),
          with);
    }
    launch(Bytes(), step.unpack);
    for (std::size_t i = 0; i < step.reduces.size(); ++i)
      with_reduction(static_cast<int>(i), [&](auto a) { launch(a, step.reduces[i]); });
  }

  Backend backend_;
  Ports ports_;
  std::vector<Part> parts_;
  std::vector<std::string> names_;  // by part
  std::unique_ptr<Program> program_;
  Index bundle_bytes_ = 0;
  typename Backend::Memory workspace_;
  std::unique_ptr<Call<Backend>> gate_;
  std::unique_ptr<RowCall<Backend>> exchange_;
  std::deque<Call<Backend>> calls_;  // of the singles
};

}  // namespace detail::reshard

/// A prepared list of moves. Movable, and empty when default-constructed; it keeps its group's connection
/// alive.
template <class Device, class... Reductions>
class Reshard {
 public:
  Reshard() = default;
  /// Collective.
  Reshard(const Device& group, const ReshardList& list, const ReshardConfig& config = {})
      : state_(std::make_shared<detail::reshard::State<Device, Reductions...>>(group, list, config)) {}
  Reshard(Reshard&&) noexcept = default;
  Reshard& operator=(Reshard&&) noexcept = default;

  std::int64_t workspace_bytes() const { return detail::prepared_state(state_).workspace_bytes; }
  /// What all ranks together send to other hosts in one call, without padding.
  std::int64_t bytes_between_hosts() const { return detail::prepared_state(state_).bytes_between_hosts; }

  /// Collective over the whole group, and allocates nothing. On a host back end the outputs are complete on
  /// return; on a GPU, when the stream has passed the call.
  /// @throws ShapeError, UsageError that name the tensor, before any rank writes any output.
  void operator()(detail::reshard::Views inputs, detail::reshard::Views outputs,
                  const Resources<typename Device::Backend::Stream>& with = {}) {
    detail::prepared_state(state_).run(inputs, outputs, with);
  }

 private:
  std::shared_ptr<detail::reshard::State<Device, Reductions...>> state_;
};

/// Plans all the moves of `list` among the ranks of `group`, whose own shape does not matter. `Reductions`
/// are a `Reduce<T, Op>` for each kind of Partial source. Collective.
/// @throws MismatchError on every rank if their lists or configs differ. The group goes on.
template <class... Reductions, class Device>
Reshard<Device, Reductions...> prepare_reshard(const Device& group, const ReshardList& list,
                                               const ReshardConfig& config = {}) {
  return {group, list, config};
}

}  // namespace shardwright
