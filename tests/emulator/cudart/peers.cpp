// SPDX-License-Identifier: MIT
// Access by one device's kernels to another's memory.
#include "cudart/call.hpp"

using namespace shardwright::emulator;

namespace {

bool can_access(int device, int peer) {
  check_device(device);
  check_device(peer);
  return device != peer && state().peers_reachable;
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
