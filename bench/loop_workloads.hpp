// SPDX-License-Identifier: MIT
// The workloads of sends and of halos, which Shardwright and the MPI peer share. Both have two ranks.
#pragma once

#include <array>
#include <stdexcept>

#include "measure.hpp"

namespace bench {

/// Of the last part of a name, such as 64KiB.
inline long bytes_in(const std::string& name) {
  const std::string size = name.substr(name.rfind('/') + 1);
  return std::stol(size) << (size.ends_with("MiB") ? 20 : size.ends_with("KiB") ? 10 : 0);
}

inline float numbered(long index, int rank = 0) { return static_cast<float>((index + 7L * rank) % 251); }

/// `send/2/SIZE`: rank 0 sends its input, and rank 1 then answers with its own.
struct RoundTrip {
  long count;
  int rank;

  RoundTrip(const std::string& name, int own) : count(bytes_in(name) / 4), rank(own) {}

  Variant variant(const std::string& contender, const std::string& name, const Buffer& in, const Buffer& out,
                  const auto& send, const auto& receive) const {
    for (long i = 0; i < count; ++i) in.data()[i] = numbered(i, rank);
    return {contender,
            name,
            &in,
            &out,
            [=, this] { rank == 0 ? void((send(), receive())) : void((receive(), send())); },
            [&out, this] {
              for (long i = 0; i < count; ++i)
                if (out.data()[i] != numbered(i, 1 - rank)) return false;
              return true;
            }};
  }
};

/// `halo/2/DIMSd.dimCUT/SIDE`: a square or a cube of floats with one ghost layer all round. It is cut along
/// one dimension, which is periodic. A square is a cube whose first dimension has one index and no ghosts.
struct Stencil {
  using Triple = std::array<long, 3>;

  int cut;
  int rank;
  Triple shape;
  Triple widths = {1, 1, 1};
  Triple local;
  Triple padded = {};

  Stencil(const std::string& name, int own) : cut(name[name.find(".dim") + 4] - '0'), rank(own) {
    shape.fill(std::stol(name.substr(name.rfind('/') + 1)));
    if (name.find("/2d.") != std::string::npos) {
      shape[0] = 1;
      widths[0] = 0;
      ++cut;
    }
    local = shape;
    local[static_cast<std::size_t>(cut)] /= 2;
    for (std::size_t dim = 0; dim < 3; ++dim) padded[dim] = local[dim] + 2 * widths[dim];
  }

  long count() const { return padded[0] * padded[1] * padded[2]; }

  /// `run` fills the ghosts of `array`. Nothing is the output alone, so that is `none`.
  Variant variant(const std::string& contender, const std::string& name, const Buffer& array,
                  const Buffer& none, const std::function<void()>& run) const {
    const auto reset = [&array, this] {
      for_elements([&](long at, float value, bool is_ghost) { array.data()[at] = is_ghost ? -1 : value; });
    };
    reset();
    return {contender, name, &array, &none, run, [&array, reset, this] {
              bool right = true;
              for_elements([&](long at, float value, bool) { right = right && array.data()[at] == value; });
              return reset(), right;
            }};
  }

 private:
  /// Those that stand for one of the tensor's.
  template <class Visit>
  void for_elements(const Visit& visit) const {
    for (long at = 0; at < count(); ++at) {
      long global = 0;
      bool is_ghost = false;
      bool exists = true;
      const Triple place{at / padded[2] / padded[1], at / padded[2] % padded[1], at % padded[2]};
      for (std::size_t dim = 0; dim < 3; ++dim) {
        const long index = place[dim] - widths[dim];
        const bool is_cut = static_cast<int>(dim) == cut;
        const bool is_own = index >= 0 && index < local[dim];
        is_ghost = is_ghost || !is_own;
        exists = exists && (is_own || is_cut);
        global = global * shape[dim] + (index + (is_cut ? rank * local[dim] : 0) + shape[dim]) % shape[dim];
      }
      if (exists) visit(at, numbered(global), is_ghost);
    }
  }
};

}  // namespace bench
