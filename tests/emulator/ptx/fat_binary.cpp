// SPDX-License-Identifier: MIT
#include "ptx/fat_binary.hpp"

#include <fatbinary_section.h>

#include <cstdint>
#include <cstring>

#include "core/failure.hpp"

namespace shardwright::emulator {
namespace {

// NVIDIA does not document the container. These are the fields that nvcc 13 is seen to write.
struct ContainerHeader {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_bytes;
  std::uint64_t entries_bytes;
};

struct EntryHeader {
  std::uint16_t kind;
  std::uint16_t version;
  std::uint32_t header_bytes;
  std::uint64_t payload_bytes;
  std::uint32_t compressed_bytes;
  std::uint32_t options_offset;
  std::uint32_t code_version;
  std::uint32_t architecture;
};

constexpr std::uint32_t container_magic = 0xBA55ED50;
constexpr std::uint16_t ptx_kind = 1;

template <class Header>
Header read_header(const char* bytes) {
  Header header{};
  std::memcpy(&header, bytes, sizeof header);
  return header;
}

}  // namespace

EmbeddedPtx extract_ptx(const void* wrapper) {
  const auto* container =
      reinterpret_cast<const char*>(static_cast<const __fatBinC_Wrapper_t*>(wrapper)->data);
  const auto header = read_header<ContainerHeader>(container);
  if (header.magic != container_magic)
    throw Failure("unknown fat binary format", cudaErrorInvalidKernelImage);

  EmbeddedPtx best;
  const char* const end = container + header.header_bytes + header.entries_bytes;
  for (const char* position = container + header.header_bytes; position < end;) {
    const auto entry = read_header<EntryHeader>(position);
    const std::string_view payload(position + entry.header_bytes, entry.payload_bytes);
    const auto architecture = static_cast<int>(entry.architecture);
    if (entry.kind == ptx_kind && entry.compressed_bytes == 0 &&
        (best.source.empty() || architecture < best.architecture)) {
      best = {payload.substr(0, payload.find('\0')), architecture};
    }
    position = payload.end();
  }
  if (best.source.empty()) {
    throw Failure("no readable PTX: build with -gencode arch=compute_80,code=compute_80 --no-compress",
                  cudaErrorNoKernelImageForDevice);
  }
  return best;
}

}  // namespace shardwright::emulator
