// SPDX-License-Identifier: MIT
#include "core/capture.hpp"
#include "core/limits.hpp"
#include "core/memory.hpp"
#include "core/stream.hpp"
#include "cudart/call.hpp"

using namespace shardwright::emulator;

namespace {

/// Those made through the API; a module's variables are not among them.
std::size_t allocations_in_use = 0;

void* allocate_for_caller(std::size_t size, int owner) {
  refuse_unsafe_call_during_capture();
  if (size == 0) return nullptr;
  HostThread& thread = this_thread();
  refuse_unless(!thread.allocation_error.strikes(), cudaErrorMemoryAllocation);
  const Allocation& allocation = allocate(size, owner);
  ++(owner == host_owner ? thread.counters.pinned_allocations : thread.counters.device_allocations);
  ++allocations_in_use;
  return reinterpret_cast<void*>(allocation.address);
}

const Allocation& allocation_to_free(const void* pointer, bool pinned) {
  const Allocation* allocation = find_allocation(address_of(pointer));
  if (allocation == nullptr || allocation->original != address_of(pointer) ||
      (allocation->owner == host_owner) != pinned) {
    throw Failure(text(pinned ? "cudaFreeHost" : "cudaFree", " of ", hexadecimal(address_of(pointer)),
                       ", which is not the start of a live ", pinned ? "pinned" : "device", " allocation"),
                  cudaErrorInvalidValue);
  }
  if (is_imported(*allocation))
    throw Failure("cudaFree of memory that cudaIpcOpenMemHandle still maps", cudaErrorInvalidValue);
  return *allocation;
}

/// Waits for the device first, as the real calls do. After a failure it only frees, so that clean-up goes
/// through.
void free_for_caller(const void* pointer, bool pinned) {
  if (pointer == nullptr) return;
  refuse_unsafe_call_during_capture();
  const int device = pinned ? this_thread().device : allocation_to_free(pointer, pinned).owner;
  ++this_thread().counters.host_synchronizations;
  if (state().sticky_error == cudaSuccess) wait_for_device(device);
  release(allocation_to_free(pointer, pinned));
  --allocations_in_use;
}

}  // namespace

std::size_t shardwright::emulator::live_allocations() {
  const std::lock_guard lock(state().mutex);
  return allocations_in_use;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return runtime_call([&] {
    void*& result = output(pointer);
    result = allocate_for_caller(size, this_thread().device);
  });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return runtime_call([&] {
    refuse_unless(flags <= (cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined));
    void*& result = output(pointer);
    result = allocate_for_caller(size, host_owner);
  });
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return cudaHostAlloc(pointer, size, cudaHostAllocDefault);
}

cudaError_t cudaFree(void* pointer) {
  return unconditional_call([&] { free_for_caller(pointer, false); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return unconditional_call([&] { free_for_caller(pointer, true); });
}

cudaError_t cudaHostGetDevicePointer(void** device_pointer, void* host_pointer, unsigned flags) {
  return runtime_call([&] {
    const Allocation* allocation = find_allocation(address_of(host_pointer));
    refuse_unless(flags == 0 && allocation != nullptr && allocation->owner == host_owner);
    output(device_pointer) = host_pointer;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return runtime_call([&] {
    cudaPointerAttributes& result = output(attributes) = {};
    result.type = cudaMemoryTypeUnregistered;
    result.device = cudaInvalidDeviceId;
    const Allocation* allocation = find_allocation(address_of(pointer));
    if (allocation == nullptr) return;
    const bool pinned = allocation->owner == host_owner;
    result.type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    result.device = pinned ? this_thread().device : allocation->owner;
    result.devicePointer = const_cast<void*>(pointer);
    result.hostPointer = pinned ? result.devicePointer : nullptr;
  });
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return runtime_call([&] {
    output(free_bytes) = limits::memory_bytes - allocated_bytes(this_thread().device);
    output(total_bytes) = limits::memory_bytes;
  });
}
