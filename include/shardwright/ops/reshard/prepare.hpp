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
  static bool serves(const GroupMove&);
};
template <class T, class Reduction>
struct Reducer<Reduce<T, Reduction>> {
  using A = typename ReductionArithmetic<T, Reduction>::Type;
  static bool serves(const GroupMove& part) {
    return part.source_type == element_type<T> && part.needs().reduction == A::reduction &&
           (A::averages || !part.needs().averages);
  }
};

/// Only floats are converted.
template <class A, class To>
using Converting = std::conditional_t<std::same_as<typename A::Element, float>,
                                      ArithmeticOf<float, A::reduction, A::averages, false, false, To>, A>;

/// Kernels 0 to 2 copy, with no conversion, to Half and to BFloat16. Then come all the reductions in each of
/// those three forms.
template <class... Reductions>
using Kernels =
    KernelSet<Converting<ArithmeticOf<float>, Half>, Converting<ArithmeticOf<float>, BFloat16>,
              typename Reducer<Reductions>::A..., Converting<typename Reducer<Reductions>::A, Half>...,
              Converting<typename Reducer<Reductions>::A, BFloat16>...>;

template <class... Reductions>
void choose_kernels(ListEntry& entry) {
  const GroupMove& part = *entry.move;
  entry.kernel = !part.converts() ? 0 : part.target_type == element_type<Half> ? 1 : 2;
  if (!part.sums()) return;
  constexpr int count = sizeof...(Reductions);
  const bool serves[] = {Reducer<Reductions>::serves(part)..., true};
  const auto reduction = static_cast<int>(std::ranges::find(serves, true) - serves);
  if (reduction == count)
    fail<UsageError>({"prepare_reshard: tensor \"", part.name, "\" has a Partial source of ",
                      to_text(part.source_type), ". Name its reduction: prepare_reshard<Reduce<T, ",
                      to_text(part.needs().averages ? Op::avg : part.needs().reduction), ">>(...)."});
  entry.sum_kernel = 3 + reduction;
  entry.kernel = entry.sum_kernel + entry.kernel * count;
}

inline std::string describe(const GroupMove& part) {
  return text({"tensor \"", part.name, "\", ", part.shape, " of ", to_text(part.source_type), " from ",
               to_text(part.from), " to ", to_text(part.to),
               part.converts() ? " as " + to_text(part.target_type) : "",
               part.shape == part.target_shape ? "" : text({" at ", part.offset})});
}

inline std::uint64_t entry_digest(const GroupMove& part) {
  std::uint64_t digest = digest_of(part.name, part.layouts_digest());
  for (const Dims* dims : {&part.shape, &part.target_shape, &part.offset})
    for (int dim = 0; dim < dims->count; ++dim) digest = digest_of_number((*dims)[dim], digest);
  for (const ElementType& type : {part.source_type, part.target_type})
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
        schedule_({group.rank()}, nullptr) {
    if (config.hosts.empty()) hosts_ = group.backend().hosts();
    hosts_.append(config.hosts);
    for (const auto& parts : Inside::of(list))
      for (const GroupMove& part : parts) entries_.push_back({&part, add_buffer(BufferRole::input, part)});
    auto entry = entries_.begin();
    for (const auto& parts : Inside::of(list)) {
      const int output = add_buffer(BufferRole::output, parts[0]);
      for (std::size_t i = 0; i < parts.size(); ++i) (entry++)->output = output;
    }
    agree();
    check();
  }

  /// Half of the budget is for scratch, and half for the executor's staging.
  std::unique_ptr<ListCall<Backend>> plan(void (*choose)(ListEntry&)) {
    for (ListEntry& entry : entries_) choose(entry);
    Refusal refusal(group_.backend());
    Options options = group_.options();
    options.own_workspace = false;
    options.staging_bytes = lesser(options.staging_bytes, config_.workspace_budget / 2);
    ListPlanner(schedule_, {group_.size(), hosts_.all(), config_.sum_within_hosts,
                            !Backend::one_address_space, config_.workspace_budget / 2 - workspace_alignment})
        .plan(entries_);
    auto call =
        std::make_unique<ListCall<Backend>>(group_.backend(), options, signature_, std::move(schedule_),
                                            std::move(buffer_names_), entries_.size());
    call->describe_peers([this](int rank, int buffer) {
      const auto number = static_cast<std::size_t>(buffer);
      return extents_of(number < entries_.size() ? BufferRole::input : BufferRole::output,
                        *buffer_moves_[number], rank);
    });
    refusal.dismiss();

    const auto all =
        gather_lines(group_, "prepare_reshard",
                     std::vector<Index>{sent_to_other_hosts(call->schedule), call->workspace_bytes});
    Index most = 0;
    for (std::size_t i = 0; i < all.size(); i += 2) {
      call->bytes_between_hosts += all[i];
      most = greater(most, all[i + 1]);
    }
    if (most > config_.workspace_budget) {
      const auto widest = std::ranges::max_element(
          entries_, {}, [](const ListEntry& entry) { return entry.move->source_type.bytes; });
      fail<UsageError>({"prepare_reshard: tensor \"", widest->move->name,
                        "\" does not fit a workspace budget of ", config_.workspace_budget,
                        " bytes. It needs ", most, " or more."});
    }
    if (group_.options().own_workspace) call->allocate_workspace();
    return call;
  }

 private:
  static Dims extents_of(BufferRole role, const GroupMove& part, int rank) {
    return role == BufferRole::output ? part.to.local_dims(part.target_shape, rank)
                                      : part.from.local_dims(part.shape, rank);
  }

  int add_buffer(BufferRole role, const GroupMove& part) {
    const bool is_output = role == BufferRole::output;
    const std::size_t number = buffer_names_.size() - (is_output ? entries_.size() : 0);
    buffer_names_.push_back(text({is_output ? "output " : "input ", number, " (\"", part.name, "\")"}));
    buffer_moves_.push_back(&part);
    return schedule_.add_buffer(
        {role, extents_of(role, part, group_.rank()), is_output ? part.target_type : part.source_type});
  }

  /// Ranks may be different programs, so they compare a digest of the config and one of each entry. If any
  /// differs, all raise MismatchError and the mesh stays usable.
  void agree() {
    std::vector<std::uint64_t> own{
        digest_of_number(config_.workspace_budget, config_.sum_within_hosts ? 1 : 0)};
    for (const int host : hosts_) own[0] = digest_of_number(host, own[0]);
    for (const ListEntry& entry : entries_) own.push_back(entry_digest(*entry.move));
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
    if (line > entries_.size()) return "no more tensors";
    if (line > 0) return describe(*entries_[line - 1].move);
    std::string words = text({"a budget of ", config_.workspace_budget, " bytes",
                              config_.sum_within_hosts ? ", sums within hosts" : "",
                              hosts_.empty() ? " and one host" : " and the hosts"});
    for (const int host : hosts_) words += text({" ", host});
    return words;
  }

  void check() const {
    if (!hosts_.empty() && hosts_.size() != group_.size())
      fail<UsageError>({"ReshardConfig: hosts has ", hosts_.size(), " entries, but the group has ",
                        group_.size(), " ranks."});
    const Index least = Index{1024} * group_.size();
    if (config_.workspace_budget < least)
      fail<UsageError>({"ReshardConfig: workspace_budget is ", config_.workspace_budget, ", but ",
                        group_.size(), " ranks need ", least, " bytes or more."});
    for (const ListEntry& entry : entries_)
      for (const GroupLayout* side : {&entry.move->from, &entry.move->to})
        if (const int highest = *std::ranges::max_element(side->ranks); highest >= group_.size())
          fail<UsageError>({"prepare_reshard: a mesh of tensor \"", entry.move->name, "\" has rank ", highest,
                            ", but the group has ", group_.size(), " ranks."});
  }

  /// Round 0 is the barrier.
  Index sent_to_other_hosts(const Schedule& schedule) const {
    Index bytes = 0;
    for (int round = 1; !hosts_.empty() && round < schedule.rounds(); ++round)
      for (const Send& send : schedule.sends(round))
        if (hosts_[send.peer] != hosts_[schedule.rank])
          bytes += send.elements * schedule.all_rounds[round].message_type.bytes;
    return bytes;
  }

  const Device& group_;
  const ReshardConfig& config_;
  std::vector<ListEntry> entries_;
  List<int> hosts_;
  Signature signature_;
  Schedule schedule_;
  std::vector<std::string> buffer_names_;
  std::vector<const GroupMove*> buffer_moves_;
};

}  // namespace detail::reshard

/// A prepared list of moves. Movable, and empty by default. It keeps its group's connection alive.
template <class Device, class... Reductions>
class Reshard {
 public:
  Reshard() = default;
  /// Collective.
  Reshard(const Device& group, const ReshardList& list, const ReshardConfig& config = {}) {
    using namespace detail::reshard;
    state_ = detail::with_memory_limit(
        [&] { return Preparation(group, list, config).plan(choose_kernels<Reductions...>); });
  }

  std::int64_t workspace_bytes() const { return detail::prepared_state(state_).workspace_bytes; }
  /// What all ranks together send to other hosts in one call, without padding.
  std::int64_t bytes_between_hosts() const { return detail::prepared_state(state_).bytes_between_hosts; }

  /// Collective over the whole group, and allocates nothing. On a host back end the outputs are complete on
  /// return; on a GPU, when the stream has passed the call.
  /// @throws ShapeError, UsageError that name the tensor, before any rank writes any output.
  void operator()(detail::reshard::Views inputs, detail::reshard::Views outputs,
                  const Resources<typename Device::Backend::Stream>& with = {}) {
    detail::prepared_state(state_).check(inputs, outputs, with);
    state_->template run<detail::reshard::Kernels<Reductions...>>();
  }

 private:
  std::unique_ptr<detail::reshard::ListCall<typename Device::Backend>> state_;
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
