// SPDX-License-Identifier: MIT
// For a call with more buffers than a handshake tells of: a first phase, in which each rank lists its own in
// a table on every peer.
#pragma once

#include <algorithm>

#include "shardwright/kernels/cuda/launch.cuh"

namespace shardwright::detail::peer {

/// Some of a rank's entries.
struct DirectoryPart {
  static constexpr int most = 480;

  Index first;  ///< in the table
  int count;
  Index handles[most];
};

template <std::same_as<DirectoryPart> Task>
__global__ void __launch_bounds__(cuda::most_threads)
    directory_kernel(const __grid_constant__ Task part, Fault*,
                     const __grid_constant__ cuda::Handshake call) {
  const bool is_well = cuda::enter(call);
  for (int member = 0; is_well && member < call.size; ++member) {
    if (call.members[member] == call.rank) continue;
    for (int i = static_cast<int>(threadIdx.x); i < part.count; i += cuda::most_threads)
      cuda::store_global(peer_addresses().of(member, 0) + (part.first + i) * Index{sizeof(Index)},
                         cuda::address_for(call, call.members[member], part.handles[i]));
  }
  cuda::leave(call);
}

/// The handshake has posted the table as buffer 0. `rank` counts within the group.
inline cudaError_t fill_directories(const cuda::Processor& processor, int rank,
                                    std::span<const Index> handles) {
  cudaError_t status = cudaSuccess;
  for (Index first = 0; status == cudaSuccess && first < std::ssize(handles); first += DirectoryPart::most) {
    DirectoryPart part{rank * std::ssize(handles) + first,
                       static_cast<int>(lesser(std::ssize(handles) - first, DirectoryPart::most))};
    std::copy_n(handles.begin() + first, part.count, part.handles);
    status = cuda::launch_in_call<directory_kernel<DirectoryPart>>(processor, 1, cuda::most_threads, part,
                                                                   first + part.count == std::ssize(handles));
  }
  return status;
}

}  // namespace shardwright::detail::peer
