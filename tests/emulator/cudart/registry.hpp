// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string_view>

#include "ptx/kernel.hpp"
#include "ptx/module.hpp"

/// What the code that nvcc generates has told the runtime about the program's kernels and variables.
namespace shardwright::emulator {

struct RegisteredKernel {
  /// Parsed on first use.
  const Kernel& parsed() {
    if (kernel == nullptr) kernel = &module->kernel(name);
    return *kernel;
  }

  Module* module = nullptr;
  std::string_view name;
  const Kernel* kernel = nullptr;
  /// By device, where cudaFuncSetAttribute has set one.
  std::map<int, std::size_t> dynamic_shared_limits{};
  /// The devices on which it has been loaded.
  std::set<int> loaded{};
};

/// Looks up the host stub of a kernel. @throws Refusal if it is not one.
RegisteredKernel& find_kernel(const void* stub);

}  // namespace shardwright::emulator
