// SPDX-License-Identifier: MIT
// Preparing a reshard: ranks agree on the list, choose each tensor's kernel, and plan one schedule.
#pragma once

#include "shardwright/ops/reshard/agreement.hpp"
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
void choose_kernels(ListEntry& entry, const std::string& name) {
  const GroupMove& part = *entry.move;
  entry.kernel = !part.converts() ? 0 : part.target_type == element_type<Half> ? 1 : 2;
  if (!part.sums()) return;
  constexpr int count = sizeof...(Reductions);
  const bool serves[] = {Reducer<Reductions>::serves(part)..., true};
  const auto reduction = static_cast<int>(std::ranges::find(serves, true) - serves);
  if (reduction == count)
    fail<UsageError>({"prepare_reshard: tensor \"", name, "\" has a Partial source of ",
                      to_text(part.source_type), ". Name its reduction: prepare_reshard<Reduce<T, ",
                      to_text(part.needs().averages ? Op::avg : part.needs().reduction), ">>(...)."});
  entry.sum_kernel = 3 + reduction;
  entry.kernel = entry.sum_kernel + entry.kernel * count;
}

/// The steps of preparing a list. After the first, ranks have agreed, so they all refuse alike.
template <class Device>
class Preparation {
  using Backend = typename Device::Backend;

 public:
  std::vector<ListEntry> entries;
  std::vector<const std::string*> names;  ///< of the entries

  Preparation(const Device& group, const ReshardList& list, const ReshardConfig& config)
      : group_(group),
        config_(config),
        signature_("reshard of % tensors", static_cast<int>(Inside::of(list).size())),
        schedule_({group.rank()}, nullptr) {
    if (config.hosts.empty()) hosts_ = group.backend().hosts();
    hosts_.append(config.hosts);
    for (const auto& tensor : Inside::of(list)) {
      for (const GroupMove& part : tensor.parts) {
        entries.push_back(
            {&part, add_buffer(BufferRole::input, tensor.name, part.from.local_dims(part.shape, group.rank()),
                               part.source_type)});
        names.push_back(&tensor.name);
      }
    }
    auto entry = entries.begin();
    for (const auto& tensor : Inside::of(list)) {
      const GroupMove& first = tensor.parts[0];
      const int output = add_buffer(BufferRole::output, tensor.name,
                                    first.to.local_dims(first.target_shape, group.rank()), first.target_type);
      for (std::size_t i = 0; i < tensor.parts.size(); ++i) (entry++)->output = output;
    }
    agree();
    check();
  }

  /// Half of the budget is for scratch, and half for the executor's staging.
  std::shared_ptr<ListCall<Backend>> plan() {
    Refusal refusal(group_.backend());
    Options options = group_.options();
    options.own_workspace = false;
    options.staging_bytes = lesser(options.staging_bytes, config_.workspace_budget / 2);
    schedule_.outputs_may_overlap = true;
    ListPlanner(schedule_, {group_.size(), hosts_.all(), config_.sum_within_hosts,
                            !Backend::one_address_space, config_.workspace_budget / 2 - workspace_alignment})
        .plan(entries);
    auto call =
        std::make_shared<ListCall<Backend>>(group_.backend(), options, signature_, std::move(schedule_),
                                            std::move(buffer_names_), entries.size());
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
          entries, {}, [](const ListEntry& entry) { return entry.move->source_type.bytes; });
      fail<UsageError>({"prepare_reshard: tensor \"",
                        *names[static_cast<std::size_t>(widest - entries.begin())],
                        "\" does not fit a workspace budget of ", config_.workspace_budget,
                        " bytes. It needs ", most, " or more."});
    }
    if (group_.options().own_workspace) call->allocate_workspace();
    return call;
  }

 private:
  int add_buffer(BufferRole role, const std::string& name, const Dims& extents, const ElementType& type) {
    const bool is_output = role == BufferRole::output;
    buffer_names_.push_back(
        text({is_output ? "output " : "input ", buffer_names_.size() - (is_output ? entries.size() : 0),
              " (\"", name, "\")"}));
    return schedule_.add_buffer({role, extents, type});
  }

  void agree() {
    std::vector<std::uint64_t> digests{
        digest_of_number(config_.workspace_budget, config_.sum_within_hosts ? 1 : 0)};
    for (const int host : hosts_) digests[0] = digest_of_number(host, digests[0]);
    for (std::size_t i = 0; i < entries.size(); ++i)
      digests.push_back(entry_digest(*names[i], *entries[i].move));
    signature_.digest = agree_on(group_, std::move(digests), [&](std::size_t line) {
      if (line > 0) return describe(*names[line - 1], *entries[line - 1].move);
      std::string words = text({"a budget of ", config_.workspace_budget, " bytes",
                                config_.sum_within_hosts ? ", sums within hosts" : "",
                                hosts_.empty() ? " and one host" : " and the hosts"});
      for (const int host : hosts_) words += text({" ", host});
      return words;
    });
  }

  void check() const {
    if (!hosts_.empty() && hosts_.size() != group_.size())
      fail<UsageError>({"ReshardConfig: hosts has ", hosts_.size(), " entries, but the group has ",
                        group_.size(), " ranks."});
    const Index least = Index{1024} * group_.size();
    if (config_.workspace_budget < least)
      fail<UsageError>({"ReshardConfig: workspace_budget is ", config_.workspace_budget, ", but ",
                        group_.size(), " ranks need ", least, " bytes or more."});
    for (std::size_t i = 0; i < entries.size(); ++i)
      for (const GroupLayout* side : {&entries[i].move->from, &entries[i].move->to})
        if (const int highest = *std::ranges::max_element(side->ranks); highest >= group_.size())
          fail<UsageError>({"prepare_reshard: a mesh of tensor \"", *names[i], "\" has rank ", highest,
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
  List<int> hosts_;
  Signature signature_;
  Schedule schedule_;
  std::vector<std::string> buffer_names_;
};

}  // namespace detail::reshard

}  // namespace shardwright
