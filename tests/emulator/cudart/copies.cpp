// SPDX-License-Identifier: MIT
// Copies and fills. Each returns as early as CUDA's rules on API synchronisation allow.
#include "cudart/copies.hpp"

#include <cstring>
#include <memory>
#include <vector>

#include "core/capture.hpp"
#include "core/memory.hpp"
#include "core/stream.hpp"
#include "cudart/call.hpp"
#include "races/shadow.hpp"

namespace shardwright::emulator {
namespace {

enum class Residence { device, pinned, pageable };

/// One end of a copy.
struct Range {
  Range(const void* pointer, std::size_t size) : pointer(pointer), size(size) {
    refuse_unless(pointer != nullptr);
    if (is_device_address(address_of(pointer))) {
      residence = Residence::device;
    } else if (find_allocation(address_of(pointer)) != nullptr) {
      residence = Residence::pinned;
    }
    static_cast<void>(bytes());
  }

  /// Checked each time, since the memory may be gone when the copy runs.
  [[nodiscard]] void* bytes() const {
    return residence == Residence::pageable ? const_cast<void*>(pointer)
                                            : checked_bytes(pointer, size, Accessor::copy, 0);
  }
  /// The same, for a copy that is running.
  [[nodiscard]] void* access(bool writes) const {
    void* const checked = bytes();
    record_access("a copy", pointer, size, writes);
    return checked;
  }
  [[nodiscard]] bool on_device() const { return residence == Residence::device; }

  const void* pointer;
  std::size_t size;
  Residence residence = Residence::pageable;
};

void check_copy(const Range& target, const Range& source, cudaMemcpyKind kind) {
  refuse_unless(kind <= cudaMemcpyDefault, cudaErrorInvalidMemcpyDirection);
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (kind != cudaMemcpyDefault && (to_device != target.on_device() || from_device != source.on_device())) {
    throw Failure("the direction of a copy does not match its pointers", cudaErrorInvalidValue);
  }
  if (overlap(target.pointer, target.size, source.pointer, source.size)) {
    throw Failure("the source and the target of a copy overlap", cudaErrorInvalidValue);
  }
}

void submit_copy(const StreamPointer& stream, const Range& target, const Range& source) {
  if (source.residence == Residence::pageable && !stream->capture) {
    // The driver stages pageable memory during the call, so the caller may reuse it at once.
    const auto* first = static_cast<const std::byte*>(source.pointer);
    const auto staged = std::make_shared<std::vector<std::byte>>(first, first + source.size);
    submit({stream},
           recipe_for([target, staged] { std::memcpy(target.access(true), staged->data(), target.size); }));
  } else {
    submit({stream}, recipe_for([target, source] {
             std::memcpy(target.access(true), source.access(false), target.size);
           }));
  }
  ++this_thread().counters.copies;
}

}  // namespace

void copy_synchronously(void* target, const void* source, std::size_t size, cudaMemcpyKind kind,
                        cudaStream_t stream) {
  if (size == 0) return;
  const Range to(target, size);
  const Range from(source, size);
  check_copy(to, from, kind);
  const StreamPointer queue = find_stream(stream);
  if (queue->capture) queue->capture->invalidate(cudaErrorStreamCaptureUnsupported);
  const bool within_devices = to.on_device() && from.on_device();
  if (!within_devices) {
    ++this_thread().counters.host_synchronizations;
    wait_for(pending_work(*queue));
  }
  submit_copy(queue, to, from);
  // From pageable memory the call returns once the data is staged, which may be before it has arrived.
  if (!to.on_device() || from.residence == Residence::pinned) wait_for(queue->tail);
}

cudaError_t fill_synchronously(void* target, int value, std::size_t size, cudaStream_t stream) {
  const cudaError_t error = cudaMemsetAsync(target, value, size, stream);
  // Only a fill of pinned memory is finished on return.
  const bool waits = error == cudaSuccess && size != 0 && !is_device_address(address_of(target));
  return waits ? cudaStreamSynchronize(stream) : error;
}

}  // namespace shardwright::emulator

using namespace shardwright::emulator;

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  return runtime_call([&] { copy_synchronously(target, source, size, kind, cudaStreamLegacy); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call([&] {
    const StreamPointer queue = find_stream(stream);
    if (size == 0) return;
    const Range to(target, size);
    const Range from(source, size);
    check_copy(to, from, kind);
    submit_copy(queue, to, from);
  });
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return runtime_call([&] {
    const StreamPointer queue = find_stream(stream);
    if (size == 0) return;
    const auto bytes = [=, device = queue->device] {
      return checked_bytes(target, size, Accessor::kernel, device);
    };
    bytes();
    submit({queue}, recipe_for([=] {
             std::memset(bytes(), value, size);
             record_access("a memset", target, size, true);
           }));
    ++this_thread().counters.memsets;
  });
}

cudaError_t cudaMemset(void* target, int value, size_t size) {
  return fill_synchronously(target, value, size, cudaStreamLegacy);
}
