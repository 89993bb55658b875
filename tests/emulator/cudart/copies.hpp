// SPDX-License-Identifier: MIT
#pragma once

#include <driver_types.h>

#include <cstddef>

namespace shardwright::emulator {

/// cudaMemcpy, with `stream` as the default stream. @pre The caller holds the lock.
void copy_synchronously(void* target, const void* source, std::size_t size, cudaMemcpyKind kind,
                        cudaStream_t stream);

/// cudaMemset, with `stream` as the default stream. @pre The caller does not hold the lock.
cudaError_t fill_synchronously(void* target, int value, std::size_t size, cudaStream_t stream);

}  // namespace shardwright::emulator
