// SPDX-License-Identifier: MIT
// The entry points that move data.
#include "core/limits.hpp"
#include "nccl/call.hpp"
#include "nccl/group.hpp"

using namespace shardwright::emulator;

namespace {

using Kind = Request::Kind;

void count_call(const Request& request) {
  Counters& counters = this_thread().counters;
  switch (request.kind) {
    case Kind::send:
      ++counters.sends;
      counters.bytes_sent += request.part_bytes();
      break;
    case Kind::receive:
      ++counters.receives;
      counters.bytes_received += request.part_bytes();
      break;
    case Kind::all_gather: ++counters.all_gathers; break;
    case Kind::reduce_scatter: ++counters.reduce_scatters; break;
    case Kind::all_reduce: ++counters.all_reduces; break;
    case Kind::broadcast: ++counters.broadcasts; break;
    case Kind::all_to_all: ++counters.all_to_alls; break;
  }
}

ncclResult_t communicate(const Request& request, ncclComm_t handle, cudaStream_t stream) {
  return nccl_call([&] {
    const CommunicatorPointer communicator = ready_communicator(handle);
    const int ranks = communicator->clique->size();
    check_argument(static_cast<unsigned>(request.type) < ncclNumTypes, "no such data type");
    check_argument(static_cast<unsigned>(request.reduction) < ncclNumOps, "no such reduction");
    check_argument(request.peer >= 0 && request.peer < ranks,
                   "the peer or root is not a rank of the communicator");
    count_call(request);
    // NCCL drops an empty collective, but an empty send still needs its receive.
    if (request.is_collective() && request.count == 0) return ncclSuccess;
    check_argument(!request.reduces() || request.type < ncclFloat8e4m3 ||
                       state().compute_capabilities.at(communicator->device) >= 90,
                   "reducing fp8 takes compute capability 9.0");

    if (request.count > limits::memory_bytes)
      throw Failure(request.describe() + " is out of bounds of any allocation");
    checked_buffers(request, communicator->rank, ranks, communicator->device);
    // A non-blocking communicator launches on a new thread, whose per-thread stream is not the caller's.
    if (stream == cudaStreamPerThread && !communicator->blocking)
      stream = create_stream(communicator->device, true);
    const StreamPointer queue = find_stream(stream, communicator->device);
    if (queue->device != communicator->device) {
      throw Failure(text(request.describe(), " has a stream of device ", queue->device,
                         " and a communicator of device ", communicator->device));
    }
    return add_to_group(communicator, queue, request);
  });
}

}  // namespace

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return communicate({Kind::send, source, nullptr, count, type, ncclSum, peer}, communicator, stream);
}

ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return communicate({Kind::receive, nullptr, target, count, type, ncclSum, peer}, communicator, stream);
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  return communicate({Kind::all_gather, source, target, count, type}, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
  return communicate({Kind::reduce_scatter, source, target, count, type, reduction}, communicator, stream);
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
  return communicate({Kind::all_reduce, source, target, count, type, reduction}, communicator, stream);
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  return communicate({Kind::broadcast, source, target, count, type, ncclSum, root}, communicator, stream);
}

ncclResult_t ncclAlltoAll(const void* source, void* target, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
  return communicate({Kind::all_to_all, source, target, count, type}, communicator, stream);
}
