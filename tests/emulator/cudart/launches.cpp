// SPDX-License-Identifier: MIT
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "core/limits.hpp"
#include "core/stream.hpp"
#include "cudart/call.hpp"
#include "cudart/registry.hpp"
#include "ptx/launch.hpp"
#include "ptx/mutation.hpp"
#include "ptx/residency.hpp"

using namespace shardwright::emulator;

namespace {

struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes;
  cudaStream_t stream;
};

/// A stack, since the arguments of one `<<<>>>` may be computed by another.
std::vector<Configuration>& configurations() {
  thread_local std::vector<Configuration> stack;
  return stack;
}

/// CUDA loads a kernel when it is first used on a device, and may wait for all of that device's work then.
RegisteredKernel& loaded_kernel(const void* function) {
  RegisteredKernel& registered = find_kernel(function);
  if (registered.loaded.insert(this_thread().device).second) wait_for_device(this_thread().device);
  return registered;
}

std::size_t dynamic_shared_limit(RegisteredKernel& registered) {
  const auto found = registered.dynamic_shared_limits.find(this_thread().device);
  if (found != registered.dynamic_shared_limits.end()) return found->second;
  return limits::shared_bytes_per_block -
         std::min<std::size_t>(registered.parsed().shared.declared_bytes, limits::shared_bytes_per_block);
}

void check_shape(const Launch& launch) {
  for (std::size_t axis = 0; axis < 3; ++axis) {
    refuse_unless(launch.grid[axis] >= 1 && launch.grid[axis] <= limits::grid_extents[axis] &&
                      launch.block[axis] >= 1 && launch.block[axis] <= limits::block_extents[axis],
                  cudaErrorInvalidConfiguration);
  }
  const unsigned threads = launch.threads();
  refuse_unless(threads <= limits::threads_per_block, cudaErrorInvalidConfiguration);
  refuse_unless(threads <= launch.kernel->max_threads);
}

void copy_arguments(Launch& launch, void** arguments) {
  const Layout& layout = launch.kernel->parameters;
  refuse_unless(arguments != nullptr || layout.regions.empty());
  launch.parameters.resize(layout.extent);
  for (const Region& region : layout.regions)
    std::memcpy(&launch.parameters[region.offset], *arguments++, region.size);
}

}  // namespace

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return runtime_call([&] {
    HostThread& thread = this_thread();
    RegisteredKernel& registered = loaded_kernel(function);
    const StreamPointer queue = find_stream(stream);
    refuse_unless(queue->device == thread.device, cudaErrorInvalidResourceHandle);

    const auto launch = std::make_shared<Launch>();
    launch->kernel = kernel_to_launch(registered.parsed());
    launch->device = thread.device;
    launch->grid = {grid.x, grid.y, grid.z};
    launch->block = {block.x, block.y, block.z};
    check_shape(*launch);
    refuse_unless(shared_bytes <= dynamic_shared_limit(registered));
    launch->dynamic_shared_bytes = static_cast<std::uint32_t>(shared_bytes);
    copy_arguments(*launch, arguments);

    refuse_unless(!thread.launch_error.strikes(), cudaErrorLaunchOutOfResources);
    submit({queue}, [launch] { return operation_for(launch); });
    ++thread.counters.kernel_launches;
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* function,
                                void** arguments) {
  const cudaError_t error = runtime_call([&] {
    refuse_unless(configuration != nullptr);
    for (unsigned index = 0; index < configuration->numAttrs; ++index) {
      // These permit an overlap or a preference that the emulator is free not to use.
      const cudaLaunchAttributeID attribute = configuration->attrs[index].id;
      if (attribute != cudaLaunchAttributeIgnore && attribute != cudaLaunchAttributePriority &&
          attribute != cudaLaunchAttributeProgrammaticStreamSerialization) {
        throw Failure(text("unknown launch attribute ", static_cast<int>(attribute)), cudaErrorNotSupported);
      }
    }
  });
  if (error != cudaSuccess) return error;
  return cudaLaunchKernel(function, configuration->gridDim, configuration->blockDim, arguments,
                          configuration->dynamicSmemBytes, configuration->stream);
}

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc turns <<<>>> into calls of these.
extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations().push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void* stream) {
  if (configurations().empty()) return cudaErrorInvalidConfiguration;
  const Configuration& top = configurations().back();
  *grid = top.grid;
  *block = top.block;
  *shared_bytes = top.shared_bytes;
  *static_cast<cudaStream_t*>(stream) = top.stream;
  configurations().pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(stub));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  return runtime_call([&] {
    RegisteredKernel& registered = loaded_kernel(function);
    const Kernel& kernel = registered.parsed();
    cudaFuncAttributes& result = output(attributes) = {};
    // CUB picks its tuning by this, and must pick the one that the PTX was compiled for.
    result.ptxVersion = result.binaryVersion = registered.module->architecture();
    result.sharedSizeBytes = kernel.shared.declared_bytes;
    result.localSizeBytes = kernel.local.declared_bytes;
    result.maxThreadsPerBlock = static_cast<int>(kernel.max_threads);
    result.maxDynamicSharedSizeBytes = static_cast<int>(dynamic_shared_limit(registered));
    result.numRegs = limits::registers_per_block / limits::threads_per_multiprocessor;
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return runtime_call([&] {
    RegisteredKernel& registered = loaded_kernel(function);
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return;
    const auto bytes = static_cast<std::size_t>(value);
    refuse_unless(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && value >= 0 &&
                  bytes + registered.parsed().shared.declared_bytes <= limits::shared_bytes_per_block_opt_in);
    registered.dynamic_shared_limits[this_thread().device] = bytes;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function, int threads,
                                                          size_t shared_bytes) {
  return runtime_call([&] {
    refuse_unless(threads > 0);
    output(blocks) = occupancy(loaded_kernel(function).parsed(), threads, shared_bytes);
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned /*flags*/) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}
