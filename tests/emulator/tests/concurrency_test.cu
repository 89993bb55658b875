// SPDX-License-Identifier: MIT
// Kernels that wait for one another, for the host or for the time, and that reach other devices' memory.
#include <atomic>
#include <set>
#include <thread>

#include "support.hpp"

namespace {

__device__ unsigned long long global_timer() {
  unsigned long long time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void set(volatile int* flag, int value) { *flag = value; }

__global__ void await(const volatile int* flag, int value) {
  while (*flag != value) __nanosleep(100);
}

/// The two sides count in turn.
__global__ void take_turns(volatile int* own, volatile int* theirs, int first, int end) {
  for (int turn = first; turn < end; turn += 2) {
    while (*own != turn) continue;
    *theirs = turn + 1;
  }
}

__global__ void await_for(const volatile int* flag, unsigned long long nanoseconds, int* gave_up) {
  const unsigned long long start = global_timer();
  while (*flag != 1 && global_timer() - start < nanoseconds) continue;
  *gave_up = *flag != 1;
}

__global__ void meet(int* arrived) {
  if (threadIdx.x != 0) return;
  atomicAdd(arrived, 1);
  while (*static_cast<volatile int*>(arrived) < gridDim.x) continue;
}

__global__ void sign(int* count, int* log, int name) {
  for (int turn = 0; turn < 3; ++turn) log[atomicAdd(count, 1)] = name;
}

}  // namespace

TEST_CASE("a kernel reaches a peer's memory only while that access is enabled") {
  const DeviceArray<int> value(std::vector{0});
  const OnDevice other(1);
  int can = 0;
  SUCCEEDS(cudaDeviceCanAccessPeer(&can, 1, 0));
  CHECK(can == 1);
  SUCCEEDS(cudaDeviceEnablePeerAccess(0, 0));
  CHECK(cudaDeviceEnablePeerAccess(0, 0) == cudaErrorPeerAccessAlreadyEnabled);
  CHECK(cudaDeviceEnablePeerAccess(1, 0) == cudaErrorInvalidDevice);
  set<<<1, 1>>>(value.data(), 7);
  CHECK(value.read() == std::vector{7});

  const DeviceArray<int> far(1);
  {
    const OnDevice first(0);
    check_caught("memory of device 1 used on device 0", [&] { set<<<1, 1>>>(far.data(), 7); });
  }
  SUCCEEDS(cudaDeviceDisablePeerAccess(0));
  CHECK(cudaDeviceDisablePeerAccess(0) == cudaErrorPeerAccessNotEnabled);
  check_caught("memory of device 0 used on device 1", [&] { set<<<1, 1>>>(value.data(), 8); });

  emulator::set_nodes(1);
  SUCCEEDS(cudaDeviceCanAccessPeer(&can, 1, 0));
  CHECK(can == 0);
  CHECK(cudaDeviceEnablePeerAccess(0, 0) == cudaErrorInvalidDevice);
  emulator::set_nodes(2, false);
  SUCCEEDS(cudaDeviceCanAccessPeer(&can, 1, 0));
  CHECK(can == 1);
  SUCCEEDS(cudaDeviceGetP2PAttribute(&can, cudaDevP2PAttrNativeAtomicSupported, 1, 0));
  CHECK(can == 0);
  emulator::set_nodes();
  cudaGetLastError();
}

TEST_CASE("an IPC handle maps memory at another address, for one device, until it is closed") {
  int* value = nullptr;
  SUCCEEDS(cudaMalloc(&value, 2 * sizeof(int)));
  cudaIpcMemHandle_t handle;
  SUCCEEDS(cudaIpcGetMemHandle(&handle, value + 1));
  const OnDevice other(1);
  void* mapped = nullptr;
  SUCCEEDS(cudaIpcOpenMemHandle(&mapped, handle, cudaIpcMemLazyEnablePeerAccess));
  CHECK(mapped != value);
  set<<<1, 1>>>(static_cast<int*>(mapped), 7);
  SUCCEEDS(cudaDeviceSynchronize());
  int read = 0;
  SUCCEEDS(cudaMemcpy(&read, value, sizeof(int), cudaMemcpyDeviceToHost));
  CHECK(read == 7);
  check_caught("memory of device 0 used on device 1", [&] { set<<<1, 1>>>(value, 8); });
  check_caught("still maps", [&] { cudaFree(value); });
  SUCCEEDS(cudaIpcCloseMemHandle(mapped));
  check_caught("freed memory", [&] { set<<<1, 1>>>(static_cast<int*>(mapped), 8); });
  SUCCEEDS(cudaFree(value));
}

TEST_CASE("kernels on two devices take turns, under any seed") {
  const PeerAccess peers;
  for (int seed = 0; seed < 8; ++seed) {
    const Seeded seeded(seed);
    const DeviceArray<int> near(std::vector{0});
    const OnDevice other(1);
    const DeviceArray<int> far(std::vector{0});
    {
      const OnDevice first(0);
      take_turns<<<1, 1>>>(near.data(), far.data(), 0, 100);
    }
    take_turns<<<1, 1>>>(far.data(), near.data(), 1, 100);
    CHECK(far.read() == std::vector{99});
    CHECK(near.read() == std::vector{100});
  }
}

TEST_CASE("a kernel waits for one that another thread has yet to launch, and for the host's own store") {
  load(set);
  int* flag = nullptr;
  SUCCEEDS(cudaMallocHost(&flag, sizeof(int)));
  *flag = 0;
  const TestStream waiting, setting;
  await<<<1, 1, 0, waiting>>>(flag, 1);
  std::thread late([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    set<<<1, 1, 0, setting>>>(flag, 1);
  });
  SUCCEEDS(cudaStreamSynchronize(waiting));
  CHECK(*flag == 1);
  late.join();

  await<<<1, 1, 0, waiting>>>(flag, 2);
  for (int poll = 0; poll < 3; ++poll) CHECK(cudaStreamQuery(waiting) == cudaErrorNotReady);
  late = std::thread([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::atomic_ref(*flag) = 2;
  });
  SUCCEEDS(cudaStreamSynchronize(waiting));
  late.join();
  SUCCEEDS(cudaFreeHost(flag));
}

TEST_CASE("the device's timer ends a wait that nothing answers, and no other") {
  load(set);
  const DeviceArray<int> flag(std::vector{0}), gave_up(1);
  const TestStream waiting, setting;
  await_for<<<1, 1, 0, waiting>>>(flag.data(), 10'000'000, gave_up.data());
  SUCCEEDS(cudaStreamSynchronize(waiting));
  CHECK(gave_up.read() == std::vector{1});

  await_for<<<1, 1, 0, waiting>>>(flag.data(), 10'000'000'000, gave_up.data());
  set<<<1, 1, 0, setting>>>(flag.data(), 1);
  SUCCEEDS(cudaStreamSynchronize(waiting));
  CHECK(gave_up.read() == std::vector{0});
}

TEST_CASE("blocks that wait keep their places, so a full device is a deadlock") {
  load(set);
  const DeviceArray<int> flag(std::vector{0});
  meet<<<4, 1024>>>(flag.data());
  CHECK(flag.read() == std::vector{4});
  const TestStream waiting, setting;
  await<<<3, 1024, 0, waiting>>>(flag.data(), 0);
  set<<<1, 1, 0, setting>>>(flag.data(), 0);
  SUCCEEDS(cudaDeviceSynchronize());

  const Impatience impatience;
  check_caught("spins", [&] { meet<<<5, 1024>>>(flag.data()); });
  check_caught("has no room for", [&] {
    await<<<4, 1024, 0, waiting>>>(flag.data(), -1);
    for (int poll = 0; poll < 2; ++poll) cudaStreamQuery(waiting);
    set<<<1, 1, 0, setting>>>(flag.data(), -1);
  });
}

TEST_CASE("seeds interleave the kernels of two streams in many ways, and each repeats") {
  const auto log_with = [](int seed) {
    const DeviceArray<int> count(std::vector{0}), log(6);
    const TestStream first, second;
    const Seeded seeded(seed);
    sign<<<1, 1, 0, first>>>(count.data(), log.data(), 1);
    sign<<<1, 1, 0, second>>>(count.data(), log.data(), 2);
    SUCCEEDS(cudaDeviceSynchronize());
    return log.read();
  };
  load(sign);
  std::set<std::vector<int>> logs;
  for (int seed = 1; seed <= 100; ++seed) {
    logs.insert(log_with(seed));
    REQUIRE(log_with(seed) == log_with(seed));
  }
  CHECK(logs.size() >= 8);  // of 20
}
