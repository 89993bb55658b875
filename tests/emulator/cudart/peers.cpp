// SPDX-License-Identifier: MIT
// Access by one device's kernels to another's memory. There is one process, so any thread may open an IPC
// handle.
#include <cstring>
#include <string_view>

#include "core/capture.hpp"
#include "core/memory.hpp"
#include "core/stream.hpp"
#include "cudart/call.hpp"

using namespace shardwright::emulator;

namespace {

bool can_access(int device, int peer) {
  check_device(device);
  check_device(peer);
  return device != peer && device / state().devices_per_node == peer / state().devices_per_node;
}

const Allocation& device_allocation(std::uint64_t address) {
  const Allocation* allocation = find_allocation(address);
  refuse_unless(allocation != nullptr && allocation->owner != host_owner);
  return *allocation;
}

/// The driver's cuMemGetAddressRange.
int address_range(unsigned long long* base, std::size_t* size, unsigned long long address) {
  return runtime_call([&] {
    output(base) = device_allocation(address).address;
    output(size) = device_allocation(address).size;
  });
}

}  // namespace

cudaError_t cudaDeviceCanAccessPeer(int* result, int device, int peer) {
  return unconditional_call([&] { output(result) = can_access(device, peer) ? 1 : 0; });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return runtime_call([&] {
    refuse_unless(flags == 0);
    refuse_unless(can_access(this_thread().device, peer), cudaErrorInvalidDevice);
    refuse_unless(state().peer_access.emplace(this_thread().device, peer).second,
                  cudaErrorPeerAccessAlreadyEnabled);
  });
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  return runtime_call([&] {
    check_device(peer);
    refuse_unless(state().peer_access.erase({this_thread().device, peer}) != 0,
                  cudaErrorPeerAccessNotEnabled);
  });
}

cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr attribute, int device, int peer) {
  return unconditional_call([&] {
    refuse_unless(device != peer, cudaErrorInvalidDevice);
    refuse_unless(attribute == cudaDevP2PAttrNativeAtomicSupported);
    output(value) = can_access(device, peer) && state().has_peer_atomics ? 1 : 0;
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  return unconditional_call([&] {
    if (std::string_view(symbol) != "cuMemGetAddressRange")
      throw Failure(text("unknown driver function ", symbol), cudaErrorNotSupported);
    output(function) = reinterpret_cast<void*>(address_range);
  });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  return runtime_call([&] {
    const Allocation& allocation = device_allocation(address_of(pointer));
    refuse_unless(allocation.importer < 0);
    std::memcpy(&(output(handle) = {}), &allocation.address, sizeof allocation.address);
  });
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  return runtime_call([&] {
    refuse_unsafe_call_during_capture();
    refuse_unless(flags == cudaIpcMemLazyEnablePeerAccess);
    std::uint64_t address = 0;
    std::memcpy(&address, &handle, sizeof address);
    const Allocation& allocation = device_allocation(address);
    const int device = this_thread().device;
    refuse_unless(allocation.owner == device || can_access(device, allocation.owner),
                  cudaErrorPeerAccessUnsupported);
    output(pointer) = reinterpret_cast<void*>(import_allocation(allocation, device).address);
  });
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  return unconditional_call([&] {
    refuse_unsafe_call_during_capture();
    const Allocation& allocation = device_allocation(address_of(pointer));
    refuse_unless(allocation.address == address_of(pointer) && allocation.importer == this_thread().device);
    release(allocation);
  });
}
