// SPDX-License-Identifier: MIT
// Preparing a reshard: ranks agree on the list, choose each tensor's kernel, and plan one schedule.
#pragma once

#include "shardwright/ops/line_gather.hpp"
#include "shardwright/ops/reshard/call.hpp"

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

/// Names a reduction that a reshard's Partial sources and targets need, since kernels come from types.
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
  static bool serves(const GroupMove&);
};
template <class T, class Reduction>
struct Reducer<Reduce<T, Reduction>> {
  using Reducing = typename ReductionArithmetic<T, Reduction>::Type;
  using A = Arithmetic<T, Reducing::reduction, Reducing::averages, false, true>;
  static bool serves(const GroupMove& part) {
    const Needs needs = part.needs();
    return part.source_type == element_type<T> &&
           (needs.reduction == A::reduction || needs.reduction == Op::none) &&
           (A::averages || !needs.averages);
  }
};

/// Kernel 0 copies, and kernel 1 does all that converts or scales. Then come the reductions.
template <class... Reductions>
using Kernels = KernelSet<Converting, typename Reducer<Reductions>::A...>;
inline constexpr int first_reducing_kernel = 2;

template <class... Reductions>
void choose_kernels(ListEntry& entry) {
  const GroupMove& part = *entry.move;
  entry.kernel = part.converts() || part.scales() ? 1 : 0;
  const Needs needs = part.needs();
  if (!needs.any()) return;
  constexpr int count = sizeof...(Reductions);
  const bool serves[] = {Reducer<Reductions>::serves(part)..., true};
  const auto reduction = static_cast<int>(std::ranges::find(serves, true) - serves);
  if (reduction == count)
    fail<UsageError>({"prepare_reshard: tensor \"", part.name, "\" has a Partial ",
                      part.sums() ? "source" : "target", " of ", to_text(part.source_type),
                      ". Name its reduction: prepare_reshard<Reduce<T, ",
                      to_text(needs.averages ? Op::avg
                              : part.sums()  ? needs.reduction
                                             : Op::sum),
                      ">>(...)."});
  entry.sum_kernel = first_reducing_kernel + reduction;
  if (entry.kernel == 0) entry.kernel = entry.sum_kernel;
}

inline std::string describe(const GroupMove& part) {
  return text({"tensor \"", part.name, "\", ", part.shape, " of ", to_text(part.source_type), " from ",
               to_text(part.from), " to ", to_text(part.to),
               part.converts() ? " as " + to_text(part.target_type) : "",
               part.conversion.factor != 1 ? " times " + std::to_string(part.conversion.factor) : "",
               part.conversion.accumulates ? ", added to the output" : "",
               part.shape == part.target_shape ? "" : text({" at ", part.offset})});
}

inline std::uint64_t entry_digest(const Target& target, const GroupMove& part) {
  std::uint64_t digest = digest_of(part.name, part.layouts_digest());
  digest = digest_of_number(bits_as<Index>(part.conversion.factor),
                            digest_of_number(part.conversion.accumulates ? 1 : 0, digest));
  for (const Dims* dims : {&part.shape, &part.target_shape, &part.offset, &target.block})
    for (int dim = 0; dim < dims->count; ++dim) digest = digest_of_number((*dims)[dim], digest);
  for (const ElementType& type : {target.source_type, target.target_type})
    digest = digest_of_number(type.bytes, digest_of_number(static_cast<Index>(type.family), digest));
  return digest;
}

/// The steps of preparing a list. After the first, ranks have agreed, so they all refuse alike.
template <class Device>
class Preparation {
  using Backend = typename Device::Backend;

 public:
  Preparation(const Device& group, const ReshardList& list, const ReshardConfig& config)
      : group_(group),
        config_(config),
        signature_("reshard of % tensors", static_cast<int>(Inside::of(list).size())),
        plan_(list, group.rank()) {
    if (config.hosts.empty()) plan_.hosts = group.backend().hosts();
    plan_.hosts.append(config.hosts);
    agree();
    check();
  }

  /// Half of the budget is for scratch, and half for the executor's staging.
  std::shared_ptr<ListCall<Backend>> plan(void (*choose)(ListEntry&)) {
    for (ListEntry& entry : plan_.entries) choose(entry);
    Refusal refusal(group_.backend());
    Options options = group_.options();
    options.own_workspace = false;
    options.staging_bytes = lesser(options.staging_bytes, config_.workspace_budget / 2);
    plan_.settings = {group_.size(),
                      {},
                      config_.sum_within_hosts,
                      !Backend::one_address_space,
                      config_.workspace_budget / 2 - workspace_alignment};
    auto call = std::make_shared<ListCall<Backend>>(group_.backend(), options, signature_, std::move(plan_));
    refusal.dismiss();

    const auto all = gather_lines(
        group_, "prepare_reshard",
        std::vector<Index>{sent_to_other_hosts(call->schedule, call->plan().hosts), call->workspace_bytes});
    Index most = 0;
    for (std::size_t i = 0; i < all.size(); i += 2) {
      call->bytes_between_hosts += all[i];
      most = greater(most, all[i + 1]);
    }
    if (most > config_.workspace_budget) {
      const auto widest = std::ranges::max_element(
          call->plan().entries, {}, [](const ListEntry& entry) { return entry.move->source_type.bytes; });
      fail<UsageError>({"prepare_reshard: tensor \"", widest->move->name,
                        "\" does not fit a workspace budget of ", config_.workspace_budget,
                        " bytes. It needs ", most, " or more."});
    }
    if (group_.options().own_workspace) call->allocate_workspace();
    return call;
  }

 private:
  /// Ranks may be different programs, so they compare a digest of the config and one of each entry. If any
  /// differs, all raise MismatchError and the mesh stays usable.
  void agree() {
    std::vector<std::uint64_t> own{
        digest_of_number(config_.workspace_budget, config_.sum_within_hosts ? 1 : 0)};
    for (const int host : plan_.hosts) own[0] = digest_of_number(host, own[0]);
    for (const Target& target : plan_.targets())
      for (const Parts* parts : {&target.values, &target.scales})
        for (const GroupMove& part : *parts) own.push_back(entry_digest(target, part));
    std::uint64_t& whole = signature_.digest;
    for (const std::uint64_t digest : own) whole = digest_of_number(static_cast<Index>(digest), whole);
    const auto heads = gather_lines(group_, "prepare_reshard", std::vector<std::uint64_t>{whole, own.size()});
    bool alike = true;
    for (std::size_t i = 0; i < heads.size(); i += 2) {
      alike = alike && heads[i] == whole;
      if (heads[i + 1] > own.size()) own.resize(heads[i + 1]);
    }
    if (alike) return;

    const auto all = gather_lines(group_, "prepare_reshard", own);
    for (std::size_t line = 0; line < own.size(); ++line)
      for (std::size_t at = line; at < all.size(); at += own.size())
        if (all[at] != own[line])
          fail<MismatchError>({"ranks disagree on a reshard: rank ", group_.rank(), " has ",
                               describe_line(line), ", where rank ", at / own.size(),
                               " has something else. Every rank must build the same list."});
  }

  std::string describe_line(std::size_t line) const {
    if (line > plan_.entries.size()) return "no more tensors";
    if (line > 0) return describe(*plan_.entries[line - 1].move);
    std::string words = text({"a budget of ", config_.workspace_budget, " bytes",
                              config_.sum_within_hosts ? ", sums within hosts" : "",
                              plan_.hosts.empty() ? " and one host" : " and the hosts"});
    for (const int host : plan_.hosts) words += text({" ", host});
    return words;
  }

  void check() const {
    if (!plan_.hosts.empty() && plan_.hosts.size() != group_.size())
      fail<UsageError>({"ReshardConfig: hosts has ", plan_.hosts.size(), " entries, but the group has ",
                        group_.size(), " ranks."});
    const Index least = Index{1024} * group_.size();
    if (config_.workspace_budget < least)
      fail<UsageError>({"ReshardConfig: workspace_budget is ", config_.workspace_budget, ", but ",
                        group_.size(), " ranks need ", least, " bytes or more."});
    for (const ListEntry& entry : plan_.entries)
      for (const GroupLayout* side : {&entry.move->from, &entry.move->to})
        if (const int highest = *std::ranges::max_element(side->ranks); highest >= group_.size())
          fail<UsageError>({"prepare_reshard: a mesh of tensor \"", entry.move->name, "\" has rank ", highest,
                            ", but the group has ", group_.size(), " ranks."});
  }

  /// Round 0 is the barrier.
  static Index sent_to_other_hosts(const Schedule& schedule, const List<int>& hosts) {
    Index bytes = 0;
    for (int round = 1; !hosts.empty() && round < schedule.rounds(); ++round)
      for (const Send& send : schedule.sends(round))
        if (hosts[send.peer] != hosts[schedule.rank])
          bytes += send.elements * schedule.all_rounds[round].message_type.bytes;
    return bytes;
  }

  const Device& group_;
  const ReshardConfig& config_;
  Signature signature_;
  ListPlan plan_;
};

}  // namespace detail::reshard

/// A prepared list of moves. Movable, and empty by default. It keeps its group's connection alive.
template <class Device, class... Reductions>
class Reshard {
  using Backend = typename Device::Backend;
  using Views = detail::reshard::Views;
  using With = Resources<typename Backend::Stream>;
  using A = detail::reshard::Kernels<Reductions...>;

 public:
  using Request = detail::RequestWithLastStep<Backend, A, detail::reshard::ListCall<Backend>>;

  Reshard() = default;
  Reshard(Reshard&&) noexcept = default;
  Reshard& operator=(Reshard&&) noexcept = default;
  /// Collective.
  Reshard(const Device& group, const ReshardList& list, const ReshardConfig& config = {}) {
    using namespace detail::reshard;
    state_ = detail::with_memory_limit(
        [&] { return Preparation(group, list, config).plan(choose_kernels<Reductions...>); });
  }

  /// Enough for every shape that it accepts.
  std::int64_t workspace_bytes() const { return detail::prepared_state(state_).workspace_bytes; }
  /// What all ranks together send to other hosts in one call at the list's shapes, without padding.
  std::int64_t bytes_between_hosts() const { return detail::prepared_state(state_).bytes_between_hosts; }

  /// Collective over the whole group, and allocates only for more paged blocks than it has had. On a host
  /// back end the outputs are complete on return; on a GPU, when the stream has passed the call.
  /// @throws ShapeError, UsageError that name the tensor, before any rank writes any output.
  void operator()(Views inputs, Views outputs, const With& with = {}) { run(inputs, outputs, nullptr, with); }
  /// The same with a global shape for each source, which is nowhere larger than the list's. It plans again,
  /// in the host's memory, when the shapes change. It is a template so that `{}` still means Resources.
  template <std::same_as<detail::reshard::Shapes> Shapes = detail::reshard::Shapes>
  void operator()(Views inputs, Views outputs, const Shapes& shapes, const With& with = {}) {
    run(inputs, outputs, &shapes, with);
  }

  /// The arrays of views need not outlive these, but the memory that they describe must outlive the request.
  Request start(Views inputs, Views outputs, const With& with = {}) {
    return begin(inputs, outputs, nullptr, with);
  }
  template <std::same_as<detail::reshard::Shapes> Shapes = detail::reshard::Shapes>
  Request start(Views inputs, Views outputs, const Shapes& shapes, const With& with = {}) {
    return begin(inputs, outputs, &shapes, with);
  }

 private:
  void run(Views inputs, Views outputs, const detail::reshard::Shapes* shapes, const With& with) {
    detail::prepared_state(state_).check(inputs, outputs, shapes, with);
    state_->before_start();
    state_->template run<A>();
    state_->after_start();
    state_->last_step();
  }
  Request begin(Views inputs, Views outputs, const detail::reshard::Shapes* shapes, const With& with) {
    detail::prepared_state(state_).check(inputs, outputs, shapes, with);
    state_->before_start();
    detail::Request<Backend, A> started(state_);
    state_->after_start();
    return Request(state_, std::move(started));
  }

  std::shared_ptr<detail::reshard::ListCall<Backend>> state_;
};

/// Plans all the moves of `list` among the ranks of `group`, whose own shape does not matter. `Reductions`
/// are a `Reduce<T, Op>` for each kind of Partial source or target. Collective.
/// @throws MismatchError on every rank if their lists or configs differ. The group goes on.
template <class... Reductions, class Device>
Reshard<Device, Reductions...> prepare_reshard(const Device& group, const ReshardList& list,
                                               const ReshardConfig& config = {}) {
  return {group, list, config};
}

}  // namespace shardwright
