// SPDX-License-Identifier: MIT
// What a rank tells each of its peers at the start of a call.
#pragma once

#include <string_view>

#include "shardwright/comm/request.hpp"
#include "shardwright/core/digest.hpp"
#include "shardwright/exec/staged/pieces.hpp"

namespace shardwright::detail::processes {

/// The direct ways, by which of its buffers a rank lets its peers reach. A call takes the first that every
/// rank offers, and is staged if there is none.
enum Way : unsigned {
  all_buffers = 1,
  outputs_only = 2,
  inputs_only = 4,
};

/// A Signature and the options that go with it, by value.
struct Description {
  Dims shape;
  Index staging_bytes = 0;
  bool native_collectives = false;
  std::uint64_t overflow = 0;  ///< a hash of the part of the call's name that did not fit
  std::size_t length = 0;
  char call[768] = {};

  void set(const Signature& signature, const Options& options) {
    shape = signature.shape;
    staging_bytes = options.staging_bytes;
    native_collectives = options.native_collectives;
    length = signature.call.copy(call, sizeof(call));
    overflow = hash_of_rest(signature);
  }

  bool is_of(const Signature& signature) const {
    return shape == signature.shape &&
           std::string_view(signature.call).substr(0, sizeof(call)) == std::string_view(call, length) &&
           overflow == hash_of_rest(signature);
  }

  bool is_of(const Options& options) const {
    return staging_bytes == options.staging_bytes && native_collectives == options.native_collectives;
  }

  std::string to_text() const {
    return detail::to_text(Signature{std::string(call, length) + (overflow != 0 ? "..." : ""), shape});
  }

 private:
  std::uint64_t hash_of_rest(const Signature& signature) const {
    if (signature.call.size() <= length) return 0;
    return digest_of(std::string_view(signature.call).substr(length)) | 1;
  }
};

/// A peer that knows the version reads only the envelope.
struct Header {
  struct Envelope {
    std::uint64_t call = 0;
    std::uint64_t version = 0;
    unsigned ways = 0;
    bool encloses = false;  ///< the first piece of the sender's stream comes with it
  } envelope;

  std::byte gap[apart] = {};      ///< from the line that the peer polls
  std::uint64_t written_for = 0;  ///< the version of all that follows, which need not be written again
  Traffic traffic;
  Description description;
};

/// In a ring, a header that offers a direct way goes on to say where the sender's buffers are. The row ranges
/// follow it.
struct Whereabouts {
  static constexpr Index nowhere = -1;

  struct Place {
    Index offset = nowhere;  ///< in the sender's segment, as are the others
    Dims extents;
    Dims strides;
    Index rows = nowhere;
  } buffer[2];
  Index workspace = nowhere;

  RowRange* ranges() { return reinterpret_cast<RowRange*>(this + 1); }
  static Index most_ranges(int ranks) { return Index{2} * ranks; }
  static Index bytes_for(int ranks) {
    return Index{sizeof(Whereabouts)} + most_ranges(ranks) * Index{sizeof(RowRange)};
  }
};

}  // namespace shardwright::detail::processes
