// SPDX-License-Identifier: MIT
// A hash that ranks can compare. Unlike std::hash, it is the same under every compiler and standard library.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardwright::detail {

/// FNV-1a. To go on from earlier bytes, pass their digest.
constexpr std::uint64_t digest_of(std::string_view bytes, std::uint64_t digest = 0xcbf29ce484222325U) {
  for (const char byte : bytes) digest = (digest ^ static_cast<unsigned char>(byte)) * 0x100000001b3U;
  return digest;
}

}  // namespace shardwright::detail
