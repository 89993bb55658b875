// SPDX-License-Identifier: MIT
#include "cudart/registry.hpp"

#include <deque>
#include <unordered_map>

#include "cudart/call.hpp"
#include "cudart/copies.hpp"

namespace shardwright::emulator {
namespace {

struct RegisteredVariable {
  Module* module;
  std::string_view name;
};

struct Registry {
  std::deque<Module> modules;
  std::unordered_map<const void*, RegisteredKernel> kernels;
  std::unordered_map<const void*, RegisteredVariable> variables;
};

Registry& registry() { return immortal<Registry>(); }

/// The address of `size` bytes at `offset` in the current device's copy of a variable.
void* variable_address(const void* symbol, std::size_t offset, std::size_t size) {
  const auto found = registry().variables.find(symbol);
  refuse_unless(found != registry().variables.end(), cudaErrorInvalidSymbol);
  const Allocation& allocation = found->second.module->variable(found->second.name, this_thread().device);
  refuse_unless(allocation.holds(allocation.address + offset, size));
  return reinterpret_cast<void*>(allocation.address + offset);
}

}  // namespace

RegisteredKernel& find_kernel(const void* stub) {
  const auto found = registry().kernels.find(stub);
  refuse_unless(found != registry().kernels.end(), cudaErrorInvalidDeviceFunction);
  return found->second;
}

}  // namespace shardwright::emulator

using namespace shardwright::emulator;

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc chooses these names.
extern "C" {

void** __cudaRegisterFatBinary(void* fat_binary) {
  const std::lock_guard lock(state().mutex);
  return reinterpret_cast<void**>(&registry().modules.emplace_back(fat_binary));
}

// Modules are read lazily and kept until the process ends, so these three have nothing to do.
void __cudaRegisterFatBinaryEnd(void** /*module*/) {}
void __cudaUnregisterFatBinary(void** /*module*/) {}
char __cudaInitModule(void** /*module*/) { return 1; }

void __cudaRegisterFunction(void** module, const char* stub, char* /*device_function*/, const char* name,
                            int /*thread_limit*/, uint3* /*thread*/, uint3* /*block*/, dim3* /*block_extent*/,
                            dim3* /*grid_extent*/, int* /*warp_size*/) {
  const std::lock_guard lock(state().mutex);
  registry().kernels.try_emplace(stub, RegisteredKernel{reinterpret_cast<Module*>(module), name});
}

void __cudaRegisterVar(void** module, char* shadow, char* /*device_address*/, const char* name,
                       int /*external*/, size_t /*size*/, int /*constant*/, int /*global*/) {
  const std::lock_guard lock(state().mutex);
  registry().variables.try_emplace(shadow, RegisteredVariable{reinterpret_cast<Module*>(module), name});
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaGetSymbolAddress(void** pointer, const void* symbol) {
  return runtime_call([&] { output(pointer) = variable_address(symbol, 0, 0); });
}

cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* source, size_t size, size_t offset,
                               cudaMemcpyKind kind) {
  return runtime_call([&] {
    copy_synchronously(variable_address(symbol, offset, size), source, size, kind, cudaStreamLegacy);
  });
}

cudaError_t cudaMemcpyFromSymbol(void* target, const void* symbol, size_t size, size_t offset,
                                 cudaMemcpyKind kind) {
  return runtime_call([&] {
    copy_synchronously(target, variable_address(symbol, offset, size), size, kind, cudaStreamLegacy);
  });
}
