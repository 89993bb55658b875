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

/// The same for a number, in one step. It is SplitMix64's mixer, so every bit of both counts.
constexpr std::uint64_t digest_of_number(std::int64_t number, std::uint64_t digest) {
  digest = digest * 0x100000001b3U + static_cast<std::uint64_t>(number) + 0x9e3779b97f4a7c15U;
  digest = (digest ^ digest >> 30) * 0xbf58476d1ce4e5b9U;
  digest = (digest ^ digest >> 27) * 0x94d049bb133111ebU;
  return digest ^ digest >> 31;
}

}  // namespace shardwright::detail
