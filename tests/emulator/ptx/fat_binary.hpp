// SPDX-License-Identifier: MIT
#pragma once

#include <string_view>

namespace shardwright::emulator {

struct EmbeddedPtx {
  std::string_view source;
  int architecture = 0;
};

/// The PTX for the lowest architecture in what nvcc hands to __cudaRegisterFatBinary.
/// @throws Failure if there is none that is not compressed.
EmbeddedPtx extract_ptx(const void* wrapper);

}  // namespace shardwright::emulator
