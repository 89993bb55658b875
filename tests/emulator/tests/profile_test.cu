// SPDX-License-Identifier: MIT
// The profile finds what is planted in small kernels, and a kernel's first use waits for the device.
#include "support.hpp"

namespace {

__global__ void __launch_bounds__(32, 4) copy_strided(int* target, const int* source, int stride) {
  target[threadIdx.x] = source[threadIdx.x * stride];
}

template <bool LoadsFirst>
__global__ void __launch_bounds__(32, 4) copy_two(int4* target, const int4* source) {
  const int4 first = source[threadIdx.x];
  if (!LoadsFirst) target[threadIdx.x] = first;
  const int4 second = source[32 + threadIdx.x];
  if (LoadsFirst) target[threadIdx.x] = first;
  target[32 + threadIdx.x] = second;
}

__global__ void touch_shared(int stride) {
  [[maybe_unused]] __shared__ volatile int words[32 * 33];
  words[threadIdx.x * stride] = 1;
}

__global__ void count_down(int turns) {
  asm volatile("{ .reg .pred more; again: sub.s32 %0, %0, 1; setp.gt.s32 more, %0, 0; @more bra again; }"
               : "+r"(turns));
}

__global__ void used_once() {}

template <class Work>
emulator::Profile profile_of(const Work& work) {
  emulator::start_profile();
  work();
  SUCCEEDS(cudaDeviceSynchronize());
  return emulator::stop_profile();
}

}  // namespace

TEST_CASE("a profile counts each thread's instructions") {
  const auto count = [](int turns) { return profile_of([&] { count_down<<<2, 40>>>(turns); }).instructions; };
  CHECK(count(11) - count(1) == 80 * 10 * 3);
}

TEST_CASE("a profile finds accesses that do not coalesce, and conflicts of banks") {
  const DeviceArray<int> source(32 * 8);
  const DeviceArray<int> target(32);
  for (const int stride : {0, 1, 8}) {
    const auto seen = profile_of([&] { copy_strided<<<1, 32>>>(target.data(), source.data(), stride); });
    CHECK(seen.uncoalesced_loads == (stride == 8 ? 1 : 0));
    CHECK((seen.uncoalesced_stores == 0 && seen.bytes_loaded == (stride == 0 ? 4 : 128) &&
           seen.vector_bytes == 0));
  }
  for (const auto& [stride, conflicts] : {std::pair{0, 0}, {1, 0}, {2, 1}, {32, 31}, {33, 0}})
    CHECK(profile_of([stride = stride] { touch_shared<<<1, 32>>>(stride); }).bank_conflicts == conflicts);
}

TEST_CASE("a profile counts the bytes that are loaded before one is used") {
  const DeviceArray<int4> source(64);
  const DeviceArray<int4> target(64);
  CHECK(profile_of([&] { copy_two<true><<<1, 32>>>(target.data(), source.data()); }).bytes_in_flight ==
        128 * 32);
  CHECK(profile_of([&] { copy_two<false><<<1, 32>>>(target.data(), source.data()); }).bytes_in_flight ==
        128 * 16);
}

TEST_CASE("a kernel's first launch on a device waits for all of its work") {
  const DeviceArray<int> array(1);
  const TestStream busy;
  for (const cudaError_t expected : {cudaSuccess, cudaErrorNotReady}) {
    SUCCEEDS(cudaMemsetAsync(array.data(), 0, sizeof(int), busy));
    used_once<<<1, 1>>>();
    CHECK(cudaStreamQuery(busy) == expected);
  }
}
