// SPDX-License-Identifier: MIT
// A reshard's call, and how the views that it is given become its schedule's buffers.
#pragma once

#include "shardwright/ops/reshard/list.hpp"

namespace shardwright::detail::reshard {

inline Buffer buffer_for(const ArgumentChecks& call, const BufferSpec& spec, const char* name,
                         const DynView& view) {
  const auto& given = Inside::of(view);
  const ElementType& type = spec.type;
  const Index bytes = spec.extents.product() * type.bytes;
  const Buffer dense{bytes == 0 ? nullptr : given.buffer.data, spec.extents, spec.extents.dense_strides()};
  if (given.bytes >= 0 && given.bytes != bytes)
    call.refuse<ShapeError>({"the ", name, " has ", given.bytes, " bytes, but this rank's part has shape ",
                             spec.extents, " and ", bytes, " bytes."});
  if (bytes == 0 && (given.bytes == 0 || given.buffer.extents.product() == 0)) return dense;
  if (given.bytes < 0) {
    call.check_extents(name, given.buffer, spec.extents);
    if (given.type.bytes != type.bytes || (given.type != type && type.family != Family::opaque))
      call.refuse<UsageError>(
          {"the ", name, " is a view of ", to_text(given.type), ", but the list says ", to_text(type), "."});
  }
  const Index alignment =
      type.family == Family::opaque ? 1 : type.bytes / (type.family == Family::complex ? 2 : 1);
  if (address_of(given.buffer.data) % alignment != 0)
    call.refuse<UsageError>({"the ", name, " is not aligned for ", to_text(type), "."});
  if (spec.role == BufferRole::output && given.is_const)
    call.refuse<UsageError>({"the ", name, " is const."});
  return given.bytes < 0 ? given.buffer : dense;
}

template <class BackendType>
class ListCall : public Call<BackendType> {
 public:
  Index bytes_between_hosts = 0;

  /// The schedule has `inputs` inputs and then its outputs, and `names` says what each is.
  ListCall(const BackendType& group, const Options& options, const Signature& call, Schedule&& planned,
           std::vector<std::string> names, std::size_t inputs)
      : Call<BackendType>(group, options, call, std::move(planned)),
        names_(std::move(names)),
        views_(names_.size()),
        inputs_(inputs) {
    spans_.reserve(names_.size() + 1);
  }

  /// Views that have passed once are not checked again.
  void check(std::span<const DynView> inputs, std::span<const DynView> outputs,
             const Resources<typename BackendType::Stream>& with) {
    Refusal refusal(this->backend);
    this->take(with);
    if (inputs.size() != inputs_ || outputs.size() != views_.size() - inputs_)
      this->template refuse<UsageError>({"the call has ", inputs.size(), " inputs and ", outputs.size(),
                                         " outputs, but the list has ", inputs_, " and ",
                                         views_.size() - inputs_,
                                         ". Pass an empty DynView where the rank holds nothing."});
    if (!this->is_bound() || !std::equal(inputs.begin(), inputs.end(), views_.data()) ||
        !std::equal(outputs.begin(), outputs.end(), views_.data() + inputs_)) {
      this->unbind();
      std::ranges::copy(outputs, std::ranges::copy(inputs, views_.begin()).out);
      check_views();
      this->bind();
    }
    refusal.dismiss();
  }

 private:
  struct Span {
    Footprint footprint;
    const char* name;
    bool is_written;
  };

  void check_views() {
    spans_.clear();
    spans_.push_back({this->footprint_of(this->workspace(), true), "workspace", true});
    for (int i = 0; i < this->buffers.size(); ++i) {
      const BufferSpec& spec = this->schedule.buffers[i];
      const char* const name = names_[static_cast<std::size_t>(i)].c_str();
      const bool is_written = spec.role == BufferRole::output;
      this->buffers[i] = buffer_for(*this, spec, name, views_[static_cast<std::size_t>(i)]);
      spans_.push_back(
          {this->footprint_of({name, this->buffers[i], spec.type.bytes}, is_written), name, is_written});
    }
    std::ranges::sort(spans_, {}, [](const Span& span) { return span.footprint.begin(); });
    for (auto span = spans_.begin(); span != spans_.end(); ++span)
      for (auto later = span + 1; later != spans_.end() && later->footprint.begin() < span->footprint.end();
           ++later)
        if (span->is_written || later->is_written)
          this->check_apart(span->name, span->footprint, later->name, later->footprint);
  }

  std::vector<std::string> names_;
  std::vector<DynView> views_;
  std::vector<Span> spans_;
  std::size_t inputs_;
};

}  // namespace shardwright::detail::reshard
