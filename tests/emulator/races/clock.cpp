// SPDX-License-Identifier: MIT
#include "races/clock.hpp"

#include <algorithm>
#include <iterator>

#include "core/state.hpp"

namespace shardwright::emulator {
namespace {

/// Merges two sorted lists, and drops each entry that one after it `implies`.
template <class T, class Implies>
void merge_into(std::vector<T>& own, const std::vector<T>& other, Implies implies) {
  if (other.empty()) return;
  std::vector<T> all;
  std::ranges::merge(own, other, std::back_inserter(all));
  own.clear();
  for (auto entry = all.rbegin(); entry != all.rend(); ++entry) {
    if (own.empty() || !implies(own.back(), *entry)) own.push_back(std::move(*entry));
  }
  std::ranges::reverse(own);
}

bool shares_chain(const Work& first, const Work& second) { return first.chain == second.chain; }
bool follows(const Epoch& later, const Epoch& earlier) { return earlier.leads_to(later); }

}  // namespace

Clock& Clock::of_hosts() { return immortal<Clock>(); }

bool Work::is_observed(std::uint64_t time) const {
  const auto later = std::ranges::upper_bound(chain->observed, std::pair(time, UINT64_MAX));
  return later != chain->observed.begin() && position < std::prev(later)->second;
}

bool Clock::covers(const Work& work) const {
  if (work.is_observed(host_time_)) return true;
  const auto last = std::ranges::lower_bound(finished_, work);
  return last != finished_.end() && last->chain == work.chain;
}

bool Clock::covers(const Epoch& epoch) const {
  if (covers(epoch.work)) return true;
  // A block's entries have all passed as many barriers, so only the first that is not earlier can follow it.
  const auto next = std::ranges::lower_bound(ended_, epoch);
  return next != ended_.end() && epoch.leads_to(*next);
}

void Clock::join(const Clock& other) {
  host_time_ = std::max(host_time_, other.host_time_);
  merge_into(finished_, other.finished_, shares_chain);
  merge_into(ended_, other.ended_, follows);
  prune();
}

void Clock::add(const Work& finished) {
  merge_into(finished_, {finished}, shares_chain);
  prune();
}

void Clock::add(std::vector<Epoch> ended) {
  std::ranges::sort(ended);
  merge_into(ended_, ended, follows);
}

void Clock::observe() const {
  Clock& hosts = of_hosts();
  for (const Work& work : finished_) {
    if (!work.is_observed()) work.chain->observed.emplace_back(++hosts.host_time_, work.position + 1);
  }
  hosts.join(*this);
}

void Clock::prune() {
  std::erase_if(finished_, [&](const Work& work) { return work.is_observed(host_time_); });
  std::erase_if(ended_, [&](const Epoch& epoch) { return covers(epoch.work); });
}

}  // namespace shardwright::emulator
