// SPDX-License-Identifier: MIT
#include <algorithm>
#include <cstdio>

#include "core/capture.hpp"
#include "core/limits.hpp"
#include "core/stream.hpp"
#include "cudart/call.hpp"

using namespace shardwright::emulator;

namespace {

cudaDeviceProp properties_of(int device) {
  check_device(device);
  cudaDeviceProp properties{};
  std::snprintf(properties.name, sizeof properties.name, "Shardwright emulator");
  properties.uuid.bytes[0] = static_cast<char>(device + 1);
  properties.pciBusID = device + 1;
  properties.major = state().compute_capabilities.at(device) / 10;
  properties.minor = state().compute_capabilities.at(device) % 10;
  properties.totalGlobalMem = limits::memory_bytes;
  properties.multiProcessorCount = limits::multiprocessors;
  properties.warpSize = limits::warp_size;
  properties.maxThreadsPerBlock = limits::threads_per_block;
  properties.maxThreadsPerMultiProcessor = limits::threads_per_multiprocessor;
  properties.maxBlocksPerMultiProcessor = limits::blocks_per_multiprocessor;
  properties.regsPerBlock = properties.regsPerMultiprocessor = limits::registers_per_block;
  properties.sharedMemPerBlock = limits::shared_bytes_per_block;
  properties.sharedMemPerBlockOptin = limits::shared_bytes_per_block_opt_in;
  properties.sharedMemPerMultiprocessor = limits::shared_bytes_per_multiprocessor;
  std::ranges::copy(limits::block_extents, properties.maxThreadsDim);
  std::ranges::copy(limits::grid_extents, properties.maxGridSize);
  properties.unifiedAddressing = properties.canMapHostMemory = properties.concurrentKernels = 1;
  return properties;
}

int attribute_of(const cudaDeviceProp& properties, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.minor;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return properties.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return properties.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return properties.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return static_cast<int>(properties.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return static_cast<int>(properties.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return static_cast<int>(properties.sharedMemPerMultiprocessor);
    case cudaDevAttrMaxBlockDimX: return properties.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return properties.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return properties.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return properties.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return properties.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return properties.maxGridSize[2];
    case cudaDevAttrUnifiedAddressing: return properties.unifiedAddressing;
    case cudaDevAttrCanMapHostMemory: return properties.canMapHostMemory;
    case cudaDevAttrConcurrentKernels: return properties.concurrentKernels;
    case cudaDevAttrPciBusId: return properties.pciBusID;
    case cudaDevAttrManagedMemory:
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrCooperativeLaunch: return 0;
    default:
      throw Failure(text("unknown device attribute ", static_cast<int>(attribute)), cudaErrorNotSupported);
  }
}

}  // namespace

cudaError_t cudaRuntimeGetVersion(int* version) {
  return unconditional_call([&] { output(version) = CUDART_VERSION; });
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  return unconditional_call([&] { output(count) = limits::device_count; });
}

cudaError_t cudaGetDevice(int* device) {
  return unconditional_call([&] { output(device) = this_thread().device; });
}

cudaError_t cudaSetDevice(int device) {
  return unconditional_call([&] {
    check_device(device);
    this_thread().device = device;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return unconditional_call([&] { output(properties) = properties_of(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return unconditional_call([&] { output(value) = attribute_of(properties_of(device), attribute); });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call([] {
    ++this_thread().counters.host_synchronizations;
    refuse_device_wait_during_capture(this_thread().device);
    refuse_unsafe_call_during_capture();
    wait_for(pending_work(this_thread().device));
  });
}
