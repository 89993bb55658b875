// SPDX-License-Identifier: MIT
// The inputs and outputs of a reshard on one rank, and the checks of what a call brings for them.
#pragma once

#include "shardwright/ops/reshard/list.hpp"

namespace shardwright::detail::reshard {

class Ports {
 public:
  /// Returns its number. All inputs are added before any output.
  int add(bool is_output, const std::string& name, const Dims& extents, const ElementType& type) {
    ports_.push_back({text({is_output ? "output " : "input ", ports_.size() - (is_output ? inputs_ : 0),
                            " (\"", name, "\")"}),
                      extents, type, is_output});
    inputs_ += is_output ? 0 : 1;
    spans_.reserve(ports_.capacity() + 1);
    return static_cast<int>(ports_.size()) - 1;
  }

  /// As the latest call gave it.
  const Buffer& buffer(int port) const { return ports_[static_cast<std::size_t>(port)].buffer; }

  /// Returns whether anything is not as in the last call that passed.
  bool check(int rank, std::span<const DynView> inputs, std::span<const DynView> outputs,
             std::span<std::byte> workspace) {
    rank_ = rank;
    if (inputs.size() != inputs_ || outputs.size() != ports_.size() - inputs_)
      refuse<UsageError>({"the call has ", inputs.size(), " inputs and ", outputs.size(),
                          " outputs, but the list has ", inputs_, " and ", ports_.size() - inputs_,
                          ". Pass an empty DynView where the rank holds nothing."});
    const auto view = [&](std::size_t i) -> const DynView& {
      return i < inputs_ ? inputs[i] : outputs[i - inputs_];
    };
    bool same = passed_ && workspace.data() == workspace_;
    for (std::size_t i = 0; same && i < ports_.size(); ++i) same = view(i) == ports_[i].view;
    if (same) return false;

    passed_ = false;
    spans_.clear();
    spans_.push_back({Footprint({workspace.data(), make_dims(workspace.size()), make_dims(1)}, 1), nullptr});
    for (std::size_t i = 0; i < ports_.size(); ++i) {
      take(ports_[i], view(i));
      spans_.push_back({Footprint(ports_[i].buffer, ports_[i].type.bytes), &ports_[i]});
    }
    check_apart();
    workspace_ = workspace.data();
    return passed_ = true;
  }

 private:
  struct Port {
    std::string name;
    Dims extents;
    ElementType type;
    bool is_output;
    DynView view = {};
    Buffer buffer = {};
  };
  struct Span {
    Footprint footprint;
    const Port* port;  // null for the workspace

    bool is_written() const { return port == nullptr || port->is_output; }
    const char* name() const { return port == nullptr ? "the workspace" : port->name.c_str(); }
  };

  template <class E>
  [[noreturn]] void refuse(std::initializer_list<Word> words) const {
    fail<E>({"reshard, rank ", rank_, ": ", text(words)});
  }

  void take(Port& port, const DynView& view) const {
    const auto& given = Inside::of(view);
    const Index bytes = port.extents.product() * port.type.bytes;
    port.view = view;
    port.buffer = {bytes == 0 ? nullptr : given.buffer.data, port.extents, port.extents.dense_strides()};
    if (given.bytes >= 0 && given.bytes != bytes)
      refuse<ShapeError>({port.name, " has ", given.bytes, " bytes, but this rank's part has shape ",
                          port.extents, " and ", bytes, " bytes."});
    if (bytes == 0 && (given.bytes == 0 || given.buffer.extents.product() == 0)) return;
    if (given.bytes < 0) {
      if (given.buffer.extents != port.extents)
        refuse<ShapeError>({port.name, " has shape ", given.buffer.extents,
                            ", but this rank's part has shape ", port.extents,
                            ". Size it with local_shape."});
      if (given.type.bytes != port.type.bytes ||
          (given.type != port.type && port.type.family != Family::opaque))
        refuse<UsageError>({port.name, " is a view of ", to_text(given.type), ", but the list says ",
                            to_text(port.type), "."});
      port.buffer = given.buffer;
    }
    const Index alignment = port.type.family == Family::opaque
                                ? 1
                                : port.type.bytes / (port.type.family == Family::complex ? 2 : 1);
    if (port.buffer.data == nullptr ||
        reinterpret_cast<std::uintptr_t>(port.buffer.data) % static_cast<std::uintptr_t>(alignment) != 0)
      refuse<UsageError>({port.name, " is null, or not aligned for ", to_text(port.type), "."});
    if (port.is_output && (given.is_const || Footprint(port.buffer, port.type.bytes).overlaps_itself()))
      refuse<UsageError>({port.name, " is const, or its strides put two elements in one place."});
  }

  void check_apart() {
    std::ranges::sort(spans_, {}, [](const Span& span) { return span.footprint.begin(); });
    for (auto span = spans_.begin(); span != spans_.end(); ++span)
      for (auto later = span + 1; later != spans_.end() && later->footprint.begin() < span->footprint.end();
           ++later)
        if ((span->is_written() || later->is_written()) && span->footprint.overlaps(later->footprint))
          refuse<UsageError>(
              {span->name(), " overlaps ", later->name(), ". Give each output memory of its own."});
  }

  std::vector<Port> ports_;
  std::vector<Span> spans_;
  std::size_t inputs_ = 0;
  std::byte* workspace_ = nullptr;
  bool passed_ = false;
  int rank_ = 0;
};

}  // namespace shardwright::detail::reshard
