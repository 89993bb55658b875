// SPDX-License-Identifier: MIT
#include "ptx/residency.hpp"

#include <algorithm>
#include <array>

#include "core/state.hpp"

namespace shardwright::emulator {
namespace {

/// A multiprocessor has so many parts, which every occupancy up to 32 divides.
constexpr std::int64_t whole = 144'403'552'893'600;
static_assert(limits::blocks_per_multiprocessor <= 32);

using Loads = std::array<std::int64_t, limits::multiprocessors>;

struct Devices {
  std::uint64_t generation = 0;
  std::array<Loads, limits::device_count> loads{};
};

Loads& loads_of(int device) {
  auto& devices = immortal<Devices>();
  if (devices.generation != state().generation) devices = {state().generation};
  return devices.loads.at(device);
}

}  // namespace

int occupancy(const Kernel& kernel, int threads, std::size_t dynamic_shared_bytes) {
  const std::size_t bytes = std::max<std::size_t>(kernel.shared.declared_bytes + dynamic_shared_bytes, 1);
  return std::min({limits::blocks_per_multiprocessor, limits::threads_per_multiprocessor / threads,
                   static_cast<int>(limits::shared_bytes_per_multiprocessor / bytes)});
}

int free_places(int device, int occupancy) {
  std::int64_t places = 0;
  for (const std::int64_t load : loads_of(device)) places += (whole - load) / (whole / occupancy);
  return static_cast<int>(places);
}

std::size_t take_place(int device, int occupancy) {
  Loads& loads = loads_of(device);
  const auto multiprocessor = static_cast<std::size_t>(std::ranges::min_element(loads) - loads.begin());
  loads.at(multiprocessor) += whole / occupancy;
  return multiprocessor;
}

void leave_place(int device, int occupancy, std::size_t multiprocessor) {
  loads_of(device).at(multiprocessor) -= whole / occupancy;
}

}  // namespace shardwright::emulator
