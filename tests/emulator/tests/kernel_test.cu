// SPDX-License-Identifier: MIT
// Launches, the cooperation of threads, and the bugs that a kernel can have.
#undef NDEBUG
#include <cassert>

#include "support.hpp"

namespace {

__global__ void store(int* target, int index) { target[index] = 1; }
__global__ void copy_vector(int4* target, const int4* source) { *target = *source; }
__global__ void divide(int* values) { values[0] /= values[1]; }
__global__ void trap() { __trap(); }
__global__ void unknown_opcode() { asm volatile("pmevent 1;"); }
__global__ void unknown_modifier(int* value) { asm("prmt.b32.f4e %0, %0, %0, %0;" : "+r"(*value)); }
__global__ void __launch_bounds__(64) bounded() {}
__global__ void check_positive(int value) { assert(value > 0); }

__global__ void spin(const volatile int* flag) {
  while (*flag != 1) {
  }
}

__global__ void index_shared(int* result, int index) {
  __shared__ volatile int fixed[4];
  extern __shared__ int dynamic[];
  fixed[index] = 3;
  dynamic[index] = 4;
  __syncthreads();
  *result = fixed[index] * dynamic[index];
}

__global__ void index_local(int* result, int count, int index) {
  int squares[40];
  for (int position = 0; position < count; ++position) squares[position] = position * position;
  *result = squares[index];
}

struct Table {
  short entries[16'000];
};
__constant__ int offsets[3] = {10, 20, 30};
__device__ int calls = 5;

__device__ __noinline__ int2 look_up(const short* entries, int index) { return {entries[index], ++calls}; }

__global__ void index_parameter(const __grid_constant__ Table table, int index, int* result) {
  const int2 found = look_up(table.entries, index);
  result[0] = found.x + offsets[index % 3];
  result[1] = found.y;
}

__global__ void jump(int* result) {
  asm("{\n"
      "table: .branchtargets zero, one;\n"
      "brx.idx %1, table;\n"
      "zero: mov.u32 %0, 10; bra.uni done;\n"
      "one: mov.u32 %0, 11;\n"
      "done: }"
      : "=r"(result[threadIdx.x])
      : "r"(threadIdx.x));
}

__global__ void load_three(int* values) {
  asm volatile(
      "{ .reg .b32 unused<3>;\n"
      ".pragma \"used_bytes_mask 4095\";\n"
      "ld.v4.u32 {unused0, unused1, %0, unused2}, [%1]; }"
      : "=r"(values[0])
      : "l"(values));
}

__global__ void number_threads(int* result) {
  const unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  const unsigned index = block * blockDim.x * blockDim.y * blockDim.z + thread;
  result[index] += static_cast<int>(index);
}

__global__ void take_tickets(int* counter, int* tickets) {
  tickets[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(counter, 1);
}

__global__ void pass_along(int* result, bool synchronize) {
  __shared__ int values[64];
  values[threadIdx.x] = 1;
  if (synchronize) __syncthreads();
  result[threadIdx.x] = values[threadIdx.x == 0 ? 63 : threadIdx.x == 63 ? 0 : threadIdx.x];
}

__global__ void split_barrier(int* result) {
  if (threadIdx.x < 32) {
    *result = __syncthreads_count(1);
  } else {
    __syncthreads();
  }
}

__global__ void starved_shuffle(int* result) {
  if (threadIdx.x == 0) *result = __shfl_sync(~0U, *result, 1);
  __syncthreads();
}

constexpr int warp_results = 10;

__global__ void cooperate(unsigned* results) {
  const unsigned lane = threadIdx.x;
  if (lane >= 32) return;
  unsigned* own = results + lane * warp_results;
  own[0] = __shfl_up_sync(~0U, lane, 3, 8);
  own[1] = __shfl_down_sync(~0U, lane, 3, 16);
  own[2] = __shfl_xor_sync(~0U, lane, 5);
  own[3] = __shfl_sync(~0U, lane, 2, 4);
  own[4] = __ballot_sync(lane < 16 ? 0xFFFFU : 0xFFFF0000U, lane % 2);
  own[5] = 2 * __any_sync(~0U, lane == 9) + __all_sync(~0U, lane != 9);
  own[6] = __match_any_sync(~0U, lane / 4);
  own[7] = __reduce_add_sync(~0U, lane);
  own[8] = __reduce_min_sync(~0U, static_cast<int>(lane) - 4);
  own[9] = __syncthreads_count(lane % 4 == 0);
}

__global__ void update_atomically(int* values, float* sum) {
  const int own = static_cast<int>(threadIdx.x);
  atomicMin(values, own - 5);
  atomicMax(values + 1, own - 5);
  atomicOr(values + 2, 1 << own);
  atomicInc(reinterpret_cast<unsigned*>(values + 3), 2);
  atomicCAS(values + 4, 0, 9);
  atomicAdd(sum, 0.5F);
}

/// Each block waits for the one before it, and in a block each thread for the one after it.
__global__ void relay(volatile int* baton) {
  const auto turn = static_cast<int>(blockIdx.x * blockDim.x + blockDim.x - 1 - threadIdx.x);
  while (*baton != turn) {
  }
  *baton = turn + 1;
}

}  // namespace

TEST_CASE("every thread of a three-dimensional grid runs once") {
  const DeviceArray<int> result(std::vector(12 * 105, 0));
  emulator::reset_counters();
  number_threads<<<dim3(2, 3, 2), dim3(7, 3, 5)>>>(result.data());
  CHECK(emulator::counters().kernel_launches == 1);
  int expected = 0;
  for (const int value : result.read()) REQUIRE(value == expected++);
}

TEST_CASE("impossible and injected launches return an error and run nothing") {
  const DeviceArray<int> array(1);
  store<<<0, 1>>>(array.data(), 0);
  CHECK(cudaGetLastError() == cudaErrorInvalidConfiguration);
  store<<<dim3(1, 65'536), 1>>>(array.data(), 0);
  CHECK(cudaGetLastError() == cudaErrorInvalidConfiguration);
  store<<<1, 1, 50'000>>>(array.data(), 0);
  CHECK(cudaGetLastError() == cudaErrorInvalidValue);
  bounded<<<1, 65>>>();
  CHECK(cudaGetLastError() == cudaErrorInvalidValue);
  emulator::fail_next_launch();
  store<<<1, 1>>>(array.data(), 0);
  CHECK(cudaGetLastError() == cudaErrorLaunchOutOfResources);
  const TestStream stream;
  SUCCEEDS(cudaSetDevice(1));
  store<<<1, 1, 0, stream>>>(array.data(), 0);
  CHECK(cudaGetLastError() == cudaErrorInvalidResourceHandle);
  SUCCEEDS(cudaSetDevice(0));
  CHECK(array.read()[0] == poison_word);
}

TEST_CASE("a kernel reaches pinned memory, but not before the host waits") {
  int* pinned = nullptr;
  SUCCEEDS(cudaMallocHost(&pinned, sizeof(int)));
  store<<<1, 1>>>(pinned, 0);
  CHECK(*pinned == poison_word);
  SUCCEEDS(cudaDeviceSynchronize());
  CHECK(*pinned == 1);
  SUCCEEDS(cudaFreeHost(pinned));
}

TEST_CASE("bad global accesses are caught") {
  const DeviceArray<int> array(9);
  int host = 0;
  const std::string message =
      check_caught("at offset 36 of an allocation of 36", [&] { store<<<1, 1>>>(array.data(), 9); });
  CHECK(message.find("at st.global.u32") != std::string::npos);
  CHECK(message.find("store(int*, int)") != std::string::npos);
  check_caught("out of bounds", [&] { store<<<1, 1>>>(array.data(), -1); });
  check_caught("host pointer", [&] { store<<<1, 1>>>(&host, 0); });
  check_caught("null pointer", [&] { store<<<1, 1>>>(nullptr, 0); });
  int* freed = DeviceArray<int>(1).data();
  check_caught("freed", [&] { store<<<1, 1>>>(freed, 0); });
  auto* vectors = reinterpret_cast<int4*>(array.data());
  check_caught("misaligned",
               [&] { copy_vector<<<1, 1>>>(vectors, reinterpret_cast<int4*>(array.data() + 1)); });
  check_caught("out of bounds", [&] { copy_vector<<<1, 1>>>(vectors, vectors + 2); });
  SUCCEEDS(cudaSetDevice(1));
  check_caught("memory of device 0 used on device 1", [&] { store<<<1, 1>>>(array.data(), 0); });
  SUCCEEDS(cudaSetDevice(0));
}

TEST_CASE("shared, local and parameter memory work within their bounds and fail outside them") {
  const DeviceArray<int> result(2);
  index_shared<<<1, 1, 16>>>(result.data(), 3);
  CHECK(result.read()[0] == 12);
  check_caught("shared", [&] { index_shared<<<1, 1, 32>>>(result.data(), 4); });
  check_caught("shared", [&] { index_shared<<<1, 1, 12>>>(result.data(), 3); });
  index_local<<<1, 1>>>(result.data(), 40, 39);
  CHECK(result.read()[0] == 39 * 39);
  check_caught("local", [&] { index_local<<<1, 1>>>(result.data(), 40, 40); });

  Table table{};
  table.entries[15'998] = -7;
  const int start = 41;
  SUCCEEDS(cudaMemcpyToSymbol(calls, &start, sizeof start));
  index_parameter<<<1, 1>>>(table, 15'998, result.data());
  CHECK(result.read() == std::vector{23, 42});
  check_caught("parameter", [&] { index_parameter<<<1, 1>>>(table, 16'000, result.data()); });
}

TEST_CASE("a load that the compiler widened is checked only where it is used") {
  const DeviceArray<int> values(std::vector{1, 2, 3});
  load_three<<<1, 1>>>(values.data());
  CHECK(values.read()[0] == 3);
  const DeviceArray<int> too_few(2);
  check_caught("out of bounds", [&] { load_three<<<1, 1>>>(too_few.data()); });
}

TEST_CASE("an indexed branch takes its entry, and has no more") {
  const DeviceArray<int> result(3);
  jump<<<1, 2>>>(result.data());
  CHECK(result.read() == std::vector{10, 11, poison_word});
  check_caught("branch index 2", [&] { jump<<<1, 3>>>(result.data()); });
}

TEST_CASE("what is unknown or undefined is caught") {
  const DeviceArray<int> array(std::vector{1, 0});
  check_caught("unknown instruction pmevent", [] { unknown_opcode<<<1, 1>>>(); });
  check_caught("unknown instruction prmt.b32.f4e", [&] { unknown_modifier<<<1, 1>>>(array.data()); });
  check_caught("division by zero", [&] { divide<<<1, 1>>>(array.data()); });
  check_caught("trapped", [] { trap<<<1, 1>>>(); });
  check_caught("value > 0", [] { check_positive<<<1, 1>>>(0); });
}

TEST_CASE("a block that cannot finish is caught") {
  const DeviceArray<int> array(1);
  check_caught("different barriers", [&] { split_barrier<<<1, 64>>>(array.data()); });
  check_caught("deadlock", [&] { starved_shuffle<<<1, 32>>>(array.data()); });
  const Impatience impatience;
  check_caught("still running", [&] { spin<<<2, 32>>>(array.data()); });
}

TEST_CASE("the two orders expose a missing barrier and an unstable ranking") {
  const emulator::ThreadOrder usual = emulator::thread_order();
  for (const auto order : {emulator::ThreadOrder::ascending, emulator::ThreadOrder::descending}) {
    emulator::set_thread_order(order);
    const bool ascending = order == emulator::ThreadOrder::ascending;
    const DeviceArray<int> values(64);
    pass_along<<<1, 64>>>(values.data(), true);
    CHECK(values.read() == std::vector(64, 1));
    pass_along<<<1, 64>>>(values.data(), false);
    CHECK(values.read()[ascending ? 0 : 63] == poison_word);

    const DeviceArray<int> counter(std::vector{0});
    const DeviceArray<int> tickets(128);
    take_tickets<<<2, 64>>>(counter.data(), tickets.data());
    const std::vector<int> taken = tickets.read();
    for (int thread = 0; thread < 128; ++thread)
      REQUIRE(taken[thread] == (ascending ? thread : 127 - thread));
  }
  emulator::set_thread_order(usual);
}

TEST_CASE("shuffles, votes, matches and reductions") {
  const DeviceArray<unsigned> results(32 * warp_results);
  cooperate<<<1, 40>>>(results.data());
  const std::vector<unsigned> all = results.read();
  for (unsigned lane = 0; lane < 32; ++lane) {
    CAPTURE(lane);
    const std::vector<unsigned> expected{lane % 8 >= 3 ? lane - 3 : lane,
                                         lane % 16 < 13 ? lane + 3 : lane,
                                         lane ^ 5,
                                         lane / 4 * 4 + 2,
                                         lane < 16 ? 0xAAAAU : 0xAAAA0000U,
                                         2,
                                         0xFU << lane / 4 * 4,
                                         496,
                                         ~3U,
                                         8};
    CHECK(std::vector(all.begin() + lane * warp_results, all.begin() + (lane + 1) * warp_results) ==
          expected);
  }
}

TEST_CASE("atomics") {
  const DeviceArray<int> values(std::vector(5, 0));
  const DeviceArray<float> sum(std::vector{1.0F});
  update_atomically<<<1, 8>>>(values.data(), sum.data());
  CHECK(values.read() == std::vector{-5, 2, 255, 2, 9});
  CHECK(sum.read()[0] == 5.0F);
}

TEST_CASE("threads and blocks that spin on each other get their turns") {
  const DeviceArray<int> baton(std::vector{0});
  relay<<<50, 3>>>(baton.data());
  CHECK(baton.read()[0] == 150);
}
