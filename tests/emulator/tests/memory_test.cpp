// SPDX-License-Identifier: MIT
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "support.hpp"

namespace {

/// The wait status of a copy of this process that runs `body` and then exits normally.
template <class Body>
int status_of_child(Body body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core_file{};
    setrlimit(RLIMIT_CORE, &no_core_file);
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    body();
    std::exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return status;
}

}  // namespace

TEST_CASE("the program can tell that it runs on the emulator") { CHECK(emulator::present()); }

TEST_CASE("each host thread has its own current device and its own counters") {
  int count = 0;
  SUCCEEDS(cudaGetDeviceCount(&count));
  CHECK(count >= 16);
  CHECK(cudaSetDevice(count) == cudaErrorInvalidDevice);
  CHECK(cudaGetLastError() == cudaErrorInvalidDevice);
  SUCCEEDS(cudaGetLastError());
  emulator::reset_counters();
  std::thread([] {
    SUCCEEDS(cudaSetDevice(5));
    const DeviceArray<int> array(3);
    cudaPointerAttributes attributes{};
    SUCCEEDS(cudaPointerGetAttributes(&attributes, array.data() + 2));
    CHECK(attributes.type == cudaMemoryTypeDevice);
    CHECK(attributes.device == 5);
    CHECK(emulator::counters().device_allocations == 1);
  }).join();
  int device = -1;
  SUCCEEDS(cudaGetDevice(&device));
  CHECK(device == 0);
  CHECK(emulator::counters() == emulator::Counters{});
}

TEST_CASE("attributes agree with properties") {
  cudaDeviceProp properties{};
  int multiprocessors = 0;
  SUCCEEDS(cudaGetDeviceProperties(&properties, 3));
  SUCCEEDS(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 3));
  CHECK(multiprocessors == properties.multiProcessorCount);
  CHECK(properties.major == 8);
}

TEST_CASE("new memory is poisoned, and pointers know what they point to") {
  const std::size_t before = emulator::live_allocations();
  CHECK(DeviceArray<int>(2).read() == std::vector{poison_word, poison_word});
  void* pinned = nullptr;
  SUCCEEDS(cudaMallocHost(&pinned, sizeof(int)));
  CHECK(*static_cast<int*>(pinned) == poison_word);
  CHECK(emulator::live_allocations() == before + 1);
  cudaPointerAttributes attributes{};
  SUCCEEDS(cudaPointerGetAttributes(&attributes, pinned));
  CHECK(attributes.type == cudaMemoryTypeHost);
  SUCCEEDS(cudaPointerGetAttributes(&attributes, &before));
  CHECK(attributes.type == cudaMemoryTypeUnregistered);
  SUCCEEDS(cudaFreeHost(pinned));
  CHECK(emulator::live_allocations() == before);
}

TEST_CASE("bad copies, fills and frees are caught") {
  const DeviceArray<int> array(4);
  std::vector<int> host(8);
  check_caught("out of bounds", [&] { cudaMemcpy(host.data(), array.data(), 20, cudaMemcpyDeviceToHost); });
  check_caught("out of bounds", [&] { cudaMemset(array.data() + 1, 0, 16); });
  check_caught("direction", [&] { cudaMemcpy(host.data(), array.data(), 4, cudaMemcpyHostToDevice); });
  check_caught("overlap", [&] { cudaMemcpy(array.data() + 1, array.data(), 8, cudaMemcpyDefault); });
  check_caught("not the start", [&] { cudaFree(array.data() + 1); });
  check_caught("not the start", [&] { cudaFreeHost(array.data()); });
  void* freed = DeviceArray<int>(1).data();
  check_caught("not the start", [&] { cudaFree(freed); });
}

TEST_CASE("a failure is sticky until it is taken") {
  emulator::expect_failure();
  int host = 0;
  CHECK(cudaMemset(&host, 0, sizeof host) == cudaErrorIllegalAddress);
  CHECK(cudaGetLastError() == cudaErrorIllegalAddress);
  CHECK(cudaGetLastError() == cudaErrorIllegalAddress);
  std::thread([] { CHECK(cudaDeviceSynchronize() == cudaErrorIllegalAddress); }).join();
  const std::string message = emulator::failure();
  CHECK(emulator::take_failure() == message);
  CHECK(emulator::failure().empty());
  SUCCEEDS(cudaGetLastError());
}

TEST_CASE("a failure that nobody takes fails the process") {
  int host = 0;
  const int status = status_of_child([&] { cudaMemset(&host, 0, sizeof host); });
  CHECK(WIFEXITED(status));
  CHECK(WEXITSTATUS(status) == 70);
}

TEST_CASE("the host faults on device memory") {
  const DeviceArray<int> array(1);
  CHECK(status_of_child([&] {
          *static_cast<volatile int*>(array.data()) = 1;
          std::_Exit(0);
        }) != 0);
}

TEST_CASE("an injected allocation error strikes once and is not a failure") {
  emulator::fail_next_allocation(1);
  const DeviceArray<int> first(1);
  void* pointer = nullptr;
  CHECK(cudaMalloc(&pointer, 4) == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
  const DeviceArray<int> third(1);
  CHECK(emulator::failure().empty());
}
