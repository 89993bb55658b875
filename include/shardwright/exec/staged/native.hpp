// SPDX-License-Identifier: MIT
// Hands a round that is a standard collective to the engine's own, packing only what is not dense.
#pragma once

#include "shardwright/exec/staged/pieces.hpp"

namespace shardwright::detail {

/// How a native round's two buffers divide into equal parts, and into pieces of those.
/// Nothing here depends on strides, so all members make the same calls.
class NativeShape {
 public:
  NativeShape(const Schedule& schedule, const Native& native, Index budget_bytes)
      : schedule_(schedule), native_(native), budget_(budget_bytes / width_) {}

  int parts(bool of_input) const { return dim(of_input) < 0 ? 1 : native_.member_count; }
  Index part_elements() const { return into_.size() / parts(false); }
  Box part(bool of_input, int index) const {
    const Box& whole = of_input ? from_ : into_;
    if (dim(of_input) < 0) return whole;
    const Index length = whole.at[dim(of_input)].length / native_.member_count;
    return whole.with(dim(of_input), interval(index * length, length));
  }

  /// Whether the parts lie one after another in a row-major buffer.
  bool is_stacked(bool of_input) const {
    for (int outer = 0; outer < dim(of_input); ++outer)
      if (from_.at[outer].size() > 1) return false;
    return true;
  }

  /// Row-major buffers need no staging, so stacked parts go in one call however large they are.
  Index piece_elements() const {
    if ((is_stacked(true) && is_stacked(false)) || part_elements() <= budget_ / all_parts())
      return part_elements();
    const Index most = budget_ / (2 * all_parts());
    return most < 16 ? greater(most, 1) : most / 16 * 16;  // so that packed parts are aligned
  }
  Index pieces() const { return part_elements() == 0 ? 0 : ceil_div(part_elements(), piece_elements()); }
  /// Several pieces take turns in two sets of slots.
  Index sets() const { return pieces() > 1 ? 2 : 1; }
  Index staging_elements() const {
    return lesser(sets() * all_parts() * piece_elements(), greater(budget_, sets() * all_parts()));
  }

  /// An all-to-all too large to stage is as fast through sends and receives, which take any strides.
  bool is_worthwhile() const {
    return native_.kind != NativeKind::all_to_all ||
           sets() * all_parts() * piece_elements() <= staging_elements();
  }

 protected:
  const Schedule& schedule_;
  const Native& native_;
  Index width_ = schedule_.type_of(native_.from).bytes;

 private:
  int dim(bool of_input) const { return of_input ? native_.split_dim : native_.join_dim; }
  Index all_parts() const { return parts(true) + parts(false); }

  Box from_ = schedule_.box(native_.from);
  Box into_ = schedule_.box(native_.into);
  Index budget_;  // in elements
};

/// One native round of one call.
class NativeRound : NativeShape {
 public:
  using NativeShape::pieces;

  /// What the engine's call takes, for elements [begin, begin + count) of each part.
  struct Piece {
    Index begin;
    Index count;
    std::byte* send;
    std::byte* receive;
  };

  NativeRound(const NativeShape& shape, const Arguments& arguments, std::byte* staging)
      : NativeShape(shape), arguments_(arguments), staging_(staging) {
    while (schedule_.members[native_.first_member + position_] != schedule_.rank) ++position_;
    reads_input_ = native_.kind != NativeKind::broadcast || position_ == native_.root;
    packs_ = reads_input_ && !is_dense(true);
    unpacks_ = !is_dense(false);
  }

  /// The staging that this rank's strides call for, in elements.
  Index staging_needed() const {
    return sets() * piece_elements() *
           ((packs_ && !packs_in_place() ? parts(true) : 0) + (unpacks_ ? parts(false) : 0));
  }
  bool fits() const { return staging_needed() <= staging_elements(); }

  Piece piece(Index number) const {
    const Index begin = number * piece_elements();
    const Index count = lesser(piece_elements(), part_elements() - begin);
    std::byte* const slots = staging_ + number % 2 * (staging_needed() / 2) * width_;
    std::byte* const receive = unpacks_ ? slots : operand(false, 0).data + begin * width_;
    std::byte* send = receive + (parts(false) > 1 ? position_ * count * width_ : 0);
    if (reads_input_ && !packs_) send = operand(true, 0).data + begin * width_;
    if (packs_ && !packs_in_place()) send = slots + (unpacks_ ? parts(false) * count * width_ : 0);
    return {begin, count, send, receive};
  }

  void pack(JobList& jobs, Index number) const {
    const auto [begin, count, send, receive] = piece(number);
    for (int index = 0; packs_ && index < parts(true); ++index)
      add_jobs(jobs, true, index, begin, count, send + index * count * width_, 1);
  }
  void unpack(JobList& jobs, Index number, int divisor) const {
    const auto [begin, count, send, receive] = piece(number);
    for (int index = 0; (unpacks_ || divisor != 1) && index < parts(false); ++index)
      add_jobs(jobs, false, index, begin, count, receive + index * count * width_, divisor);
  }

 private:
  /// An input of one part is packed straight to where its result will be.
  bool packs_in_place() const { return parts(true) == 1; }

  const Region& region(bool of_input) const { return of_input ? native_.from : native_.into; }
  Operand operand(bool of_input, int index) const {
    return operand_in(schedule_, region(of_input), part(of_input, index), arguments_);
  }

  bool is_dense(bool of_input) const {
    const bool parts_adjoin =
        parts(of_input) == 1 || (is_stacked(of_input) && piece_elements() == part_elements());
    return parts_adjoin && is_packed(job_of(schedule_.box(region(of_input)), width_, Combine::copy),
                                     operand_in(schedule_, region(of_input), arguments_));
  }

  void add_jobs(JobList& jobs, bool of_input, int index, Index begin, Index count, std::byte* packed,
                int divisor) const {
    const Operand whole = operand(of_input, index);
    const Job loops =
        job_of(part(of_input, index), width_, divisor == 1 ? Combine::copy : Combine::reduce, divisor);
    for_each_stretch(loops, begin, begin + count, [&](const Stretch& stretch) {
      const Operand dense = packed_operand(stretch.loops, packed + (stretch.first - begin) * width_, width_);
      jobs.add(stretch.loops, of_input ? stretch.of(whole) : dense, of_input ? dense : stretch.of(whole));
    });
  }

  const Arguments& arguments_;
  std::byte* staging_;
  int position_ = 0;
  bool reads_input_;
  bool packs_;
  bool unpacks_;
};

}  // namespace shardwright::detail
