// SPDX-License-Identifier: MIT
// Plans that share their messages: in each round a rank packs all that it sends, makes one exchange, and
// unpacks. Small tensors go this way, and in pieces those that are converted or summed between meshes.
#pragma once

#include "shardwright/core/narrow_task.hpp"
#include "shardwright/ops/reshard/ports.hpp"
#include "shardwright/ops/row_exchange.hpp"

namespace shardwright::detail::reshard {

/// A Crossing, with its ports and its reduction's number in the reshard's list of those; -1 if it has none.
struct Part {
  Crossing crossing;
  int input = 0;
  int output = 0;
  int reduction = -1;
};

/// Each plan's stretch of a message, and its scratch, begin at a multiple of this many bytes.
inline constexpr Index bundle_alignment = 16;

class Bundle {
 public:
  /// One Stage of all the plans.
  struct Step {
    bool travels = false;
    std::vector<Index> sent;  ///< bytes, by peer
    std::vector<Index> received;
    std::vector<NarrowFloats> narrow_first;  ///< before the exchange
    JobList pack;
    JobList unpack;
    std::vector<JobList> reduces;  ///< by reduction
  };

  Step steps[Stage::count];

  Bundle(int ranks, int reductions) : out_(static_cast<std::size_t>(ranks)), in_(out_.size()) {
    for (Step& step : steps) {
      step.sent = step.received = out_;
      step.reduces.resize(static_cast<std::size_t>(reductions));
    }
  }

  /// No rank needs more workspace for `plan`.
  static Index bound(const CrossingPlan& plan, const Part& part, int ranks) {
    const Index peers = lesser(
        ranks - 1, static_cast<Index>(part.crossing.from.ranks.size() + part.crossing.to.ranks.size()));
    return plan.most_bytes + (2 * peers + 1) * bundle_alignment;
  }

  void add(CrossingPlan plan, const Part& part) {
    const Schedule& schedule = plan.schedule;
    for (int stage = 0; stage < Stage::count; ++stage) {
      Step& step = steps[stage];
      step.travels = step.travels || plan.travels[stage];
      for (const Send& send : schedule.sends(stage))
        step.sent[static_cast<std::size_t>(send.peer)] +=
            send.elements * part.crossing.width_in(send.into.buffer);
      for (const Receive& receive : schedule.receives(stage))
        for (const Source& source : schedule.sources(receive))
          if (source.peer != schedule.rank)
            step.received[static_cast<std::size_t>(source.peer)] +=
                receive.elements * part.crossing.width_in(receive.into.buffer);
      align(step.sent);
      align(step.received);
    }
    const Index scratch_at = std::exchange(
        scratch_bytes_, scratch_bytes_ + round_up(schedule.scratch_elements * part.crossing.source_type.bytes,
                                                  bundle_alignment));
    members_.push_back({std::move(plan.schedule), &part, scratch_at});
  }

  static Index total(const std::vector<Index>& counts) {
    return std::accumulate(counts.begin(), counts.end(), Index{0});
  }
  Index workspace_bytes() const {
    Index boxes = 0;
    for (const Step& step : steps) boxes = greater(boxes, total(step.sent) + total(step.received));
    return scratch_bytes_ + boxes;
  }
  std::byte* outbox(std::byte* workspace) const { return workspace + scratch_bytes_; }
  std::byte* inbox(const Step& step, std::byte* workspace) const {
    return outbox(workspace) + total(step.sent);
  }

  /// Makes all the room that `bind` can need.
  void reserve() {
    for (int stage = 0; stage < Stage::count; ++stage) {
      Index sends = 0;
      Index converted = 0;
      Index receives = 0;
      std::vector<Index> terms(steps[stage].reduces.size());
      for (const Member& member : members_) {
        const Schedule& schedule = member.schedule;
        sends += std::ssize(schedule.sends(stage));
        receives += std::ssize(schedule.receives(stage));
        if (member.part->crossing.narrows())
          converted += std::ssize(schedule.sends(stage)) + std::ssize(schedule.receives(stage));
        for (const Receive& receive : schedule.receives(stage))
          if (receive.combine == Combine::reduce)
            terms[static_cast<std::size_t>(member.part->reduction)] += receive.source_count + 1;
      }
      Step& step = steps[stage];
      step.narrow_first.reserve(static_cast<std::size_t>(converted));
      step.pack = JobList(sends, 2 * sends, nullptr);
      step.unpack = JobList(receives, 2 * receives, nullptr);
      for (std::size_t i = 0; i < terms.size(); ++i)
        step.reduces[i] = JobList(terms[i] / 2, terms[i], nullptr);
    }
  }

  void bind(const Ports& ports, std::byte* workspace) {
    for (int stage = 0; stage < Stage::count; ++stage) {
      Step& step = steps[stage];
      step.narrow_first.clear();
      step.pack.clear();
      step.unpack.clear();
      for (JobList& reduces : step.reduces) reduces.clear();
      std::exclusive_scan(step.sent.begin(), step.sent.end(), out_.begin(), scratch_bytes_);
      std::exclusive_scan(step.received.begin(), step.received.end(), in_.begin(),
                          scratch_bytes_ + total(step.sent));
      for (const Member& member : members_) {
        const Arguments arguments{{ports.buffer(member.part->input), ports.buffer(member.part->output)},
                                  workspace + member.scratch_at};
        bind(step, stage, member, arguments, workspace);
        align(out_);
        align(in_);
      }
    }
  }

 private:
  struct Member {
    Schedule schedule;
    const Part* part;
    Index scratch_at;
  };

  static void align(std::vector<Index>& positions) {
    for (Index& position : positions) position = round_up(position, bundle_alignment);
  }

  /// Copies are of bytes, with a loop over those of an element.
  static void add_copy(JobList& jobs, Job loops, Operand from, Operand to, Index width) {
    const auto prepend = [&](Index(&values)[max_loops], Index value) {
      std::copy_backward(values, values + loops.depth, values + loops.depth + 1);
      values[0] = value;
    };
    prepend(loops.extent, width);
    prepend(from.stride, 1);
    prepend(to.stride, 1);
    ++loops.depth;
    jobs.open(loops);
    jobs.add_source(from);
    jobs.add_target(to);
    jobs.close();
  }

  void bind(Step& step, int stage, const Member& member, const Arguments& arguments, std::byte* workspace) {
    const Schedule& schedule = member.schedule;
    const Crossing& crossing = member.part->crossing;
    const auto own = [&](const Region& region) {
      return operand_in(schedule, region, arguments, crossing.width_in(region.buffer));
    };
    const auto boxed = [&](Index& position, const Job& loops, Index width) {
      return packed_operand(loops, workspace + std::exchange(position, position + loops.elements() * width),
                            width);
    };
    const auto carry = [&](JobList& jobs, const Job& loops, const Region& from, const Operand& to,
                           int to_buffer) {
      if (crossing.width_in(from.buffer) == crossing.width_in(to_buffer))
        return add_copy(jobs, loops, own(from), to, crossing.width_in(to_buffer));
      NarrowFloats& task = step.narrow_first.emplace_back(
          NarrowFloats{loops, {own(from), to}, crossing.target_type == element_type<Half>});
      task.loops.sources = task.loops.targets = 1;
      simplify(task.loops, task.operands);
    };

    for (const Send& send : schedule.sends(stage)) {
      const Job loops = job_of(schedule.box(send.from), Combine::copy);
      carry(step.pack, loops, send.from,
            boxed(out_[static_cast<std::size_t>(send.peer)], loops, crossing.width_in(send.into.buffer)),
            send.into.buffer);
    }
    for (const Receive& receive : schedule.receives(stage)) {
      const Job loops =
          job_of(schedule.box(receive.into), receive.combine, schedule.all_rounds[stage].divisor);
      const Index width = crossing.width_in(receive.into.buffer);
      const auto arrived = [&](const Source& source) {
        return boxed(in_[static_cast<std::size_t>(source.peer)], loops, width);
      };
      const std::span<const Source> sources = schedule.sources(receive);
      if (receive.combine == Combine::reduce) {
        JobList& reduces = step.reduces[static_cast<std::size_t>(member.part->reduction)];
        reduces.open(loops);
        for (const Source& source : sources)
          reduces.add_source(source.peer == schedule.rank ? own(source.from) : arrived(source));
        reduces.add_target(own(receive.into));
        reduces.close();
      } else if (sources[0].peer == schedule.rank) {
        carry(step.unpack, loops, sources[0].from, own(receive.into), receive.into.buffer);
      } else {
        add_copy(step.unpack, loops, arrived(sources[0]), own(receive.into), width);
      }
    }
  }

  std::vector<Member> members_;
  Index scratch_bytes_ = 0;
  std::vector<Index> out_;  // where the next bytes for each peer go, in the workspace
  std::vector<Index> in_;
};

}  // namespace shardwright::detail::reshard
