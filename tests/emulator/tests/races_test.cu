// SPDX-License-Identifier: MIT
// Each pattern of synchronisation passes the race detector, and fails it with any one part weakened.
#include "support.hpp"

namespace {

class Detecting {
 public:
  Detecting() { emulator::set_detects_races(true); }
  ~Detecting() { emulator::set_detects_races(usual_); }

 private:
  bool usual_ = emulator::detects_races();
};

/// Returns how many there are.
template <class Program>
int check_every_mutant_races(const char* kernel, const Program& program) {
  program();
  SUCCEEDS(cudaDeviceSynchronize());
  for (int number = 0;; ++number) {
    emulator::set_mutant(kernel, number);
    emulator::expect_failure();
    program();
    cudaDeviceSynchronize();
    const std::string failure = emulator::take_failure();
    const emulator::Mutant mutant = emulator::mutant();
    emulator::set_mutant("", 0);
    if (mutant.change.empty()) return number;
    CAPTURE(mutant.change);
    CHECK(mutant.was_executed);
    CHECK(failure.starts_with("data race"));
  }
}

__device__ void store_release(int* flag, int value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(flag), "r"(value) : "memory");
}
__device__ int load_acquire(const int* flag) {
  int value = 0;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__global__ void fill(int* values, int value) { values[blockIdx.x * blockDim.x + threadIdx.x] = value; }
__global__ void fill_bytes(char* bytes, int step) { bytes[threadIdx.x * step] = 1; }
__global__ void copy(int* to, const int* from) { to[threadIdx.x] = from[threadIdx.x]; }
__global__ void count(int* counter) { atomicAdd(counter, 1); }
__global__ void count_everywhere(int* counter) { atomicAdd_system(counter, 1); }
__global__ void count_in_block(int* counter) { atomicAdd_block(counter, 1); }

__global__ void rotate(int* values) {
  __shared__ int held[64];
  held[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  const int next = held[(threadIdx.x + 32) % 64];
  __syncthreads();
  held[threadIdx.x] = next;
  __syncwarp();
  values[threadIdx.x] = held[threadIdx.x ^ 1];
}

/// The last block to finish reads what all have written.
__global__ void sum_blocks(int* parts, int* finished, int* total) {
  parts[blockIdx.x] = 1;
  __threadfence();
  if (atomicAdd(finished, 1) % gridDim.x != gridDim.x - 1) return;
  __threadfence();
  *total = 0;
  for (unsigned block = 0; block < gridDim.x; ++block) *total += parts[block];
}

struct Side {
  int flag;
  int finished;
  int inbox[128];
  int received[128];
};

/// All blocks store into the peer's inbox. The last one out tells the peer, and reads its own inbox.
__global__ void trade(Side* own, Side* theirs, int round) {
  __shared__ bool is_last;
  theirs->inbox[blockIdx.x * blockDim.x + threadIdx.x] = round;
  __syncthreads();
  if (threadIdx.x == 0) {
    int ticket = 0;
    asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(ticket) : "l"(&own->finished) : "memory");
    is_last = ticket % gridDim.x == gridDim.x - 1;
    if (is_last) store_release(&theirs->flag, round);
    if (is_last)
      while (load_acquire(&own->flag) != round) continue;
  }
  __syncthreads();
  if (!is_last) return;
  own->received[threadIdx.x] = own->inbox[threadIdx.x];
  own->received[64 + threadIdx.x] = own->inbox[64 + threadIdx.x];
}

enum class Reader { acquires, reduces, uses_read_only_cache };

template <Reader How>
__global__ void pass_message(int* flag, int* message) {
  if (blockIdx.x == 0) {
    message[0] = 5;
    return store_release(flag, 1);
  }
  if (How == Reader::reduces) {
    asm volatile("red.relaxed.sys.add.u32 [%0], 0;\nfence.acq_rel.sys;" : : "l"(flag) : "memory");
  } else {
    while (load_acquire(flag) != 1) continue;
  }
  message[1] = How == Reader::uses_read_only_cache ? __ldg(message) : message[0];
}

}  // namespace

TEST_CASE("threads that write the same bytes race, and the message names both") {
  const Detecting detecting;
  const DeviceArray<char> bytes(64);
  fill_bytes<<<1, 64>>>(bytes.data(), 1);
  SUCCEEDS(cudaDeviceSynchronize());
  const std::string message = check_caught("data race", [&] { fill_bytes<<<1, 2>>>(bytes.data(), 0); });
  for (const char* part : {"a write by st.global.u8", "fill_bytes", "thread 0)", "thread 1)"})
    CHECK(message.find(part) != std::string::npos);
}

TEST_CASE("streams, events, graphs and the host order work, and nothing else does") {
  const Detecting detecting;
  load(fill);
  load(copy);
  const DeviceArray<int> source(32), target(32), other(32);
  const TestStream first, second;
  const TestEvent event;
  const auto write = [&](cudaStream_t stream) { fill<<<1, 32, 0, stream>>>(source.data(), 1); };
  const auto read = [&](cudaStream_t stream) { copy<<<1, 32, 0, stream>>>(target.data(), source.data()); };
  const auto order = [&](cudaStream_t before, cudaStream_t after) {
    SUCCEEDS(cudaEventRecord(event, before));
    SUCCEEDS(cudaStreamWaitEvent(after, event));
  };

  write(first);
  read(first);
  order(first, second);
  write(second);
  SUCCEEDS(cudaStreamSynchronize(second));
  read(first);
  copy<<<1, 32, 0, second>>>(other.data(), source.data());
  SUCCEEDS(cudaDeviceSynchronize());

  check_caught("data race", [&] { write(first), read(second); });
  check_caught("data race", [&] { order(first, second), read(first), write(second); });
  check_caught("a write by a memset",
               [&] { read(first), cudaMemsetAsync(source.data() + 31, 0, 1, second); });
  check_caught("a read by a copy", [&] {
    write(first);
    cudaMemcpyAsync(target.data(), source.data(), 4, cudaMemcpyDeviceToDevice, second);
  });
  // The host's wait orders only what it enqueues afterwards.
  check_caught("data race", [&] { read(second), write(first), cudaStreamSynchronize(first); });

  for (const bool ordered : {true, false}) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    SUCCEEDS(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
    if (!ordered) order(first, second);
    write(first);
    if (ordered) order(first, second);
    read(second);
    order(second, first);
    SUCCEEDS(cudaStreamEndCapture(first, &graph));
    SUCCEEDS(cudaGraphInstantiate(&replay, graph));
    if (ordered) {
      for (int launch = 0; launch < 3; ++launch) SUCCEEDS(cudaGraphLaunch(replay, first));
      SUCCEEDS(cudaDeviceSynchronize());
    } else {
      check_caught("data race", [&] { cudaGraphLaunch(replay, first); });
    }
    SUCCEEDS(cudaGraphExecDestroy(replay));
    SUCCEEDS(cudaGraphDestroy(graph));
  }
}

TEST_CASE("atomics need no order if each one's scope includes the other") {
  const Detecting detecting;
  const PeerAccess peers;
  const DeviceArray<int> counter(std::vector{0});
  const auto on_both_devices = [&](auto kernel) {
    kernel<<<1, 1>>>(counter.data());
    const OnDevice other(1);
    kernel<<<1, 1>>>(counter.data());
    cudaDeviceSynchronize();
  };
  count_in_block<<<1, 64>>>(counter.data());
  count<<<3, 64>>>(counter.data());
  SUCCEEDS(cudaDeviceSynchronize());
  on_both_devices(count_everywhere);
  CHECK(counter.read() == std::vector{258});
  check_caught("data race", [&] { count_in_block<<<2, 1>>>(counter.data()); });
  check_caught("data race", [&] { on_both_devices(count); });
}

TEST_CASE("every barrier of a block and of a warp is needed") {
  const Detecting detecting;
  const DeviceArray<int> values(64);
  CHECK(check_every_mutant_races("rotate", [&] { rotate<<<1, 64>>>(values.data()); }) == 3);
}

TEST_CASE("fences around a relaxed counter order the blocks of a device") {
  const Detecting detecting;
  DeviceArray<int> parts(20), total(1);
  const auto program = [&] {
    const DeviceArray<int> finished(std::vector{0});
    sum_blocks<<<20, 1>>>(parts.data(), finished.data(), total.data());
  };
  CHECK(check_every_mutant_races("sum_blocks", program) == 5);
}

TEST_CASE("a release carries all blocks' stores to another device, and no weaker one does") {
  const Detecting detecting;
  const PeerAccess peers;
  for (int seed = 0; seed < 8; ++seed) {
    const Seeded seeded(seed);
    const auto program = [] {
      const DeviceArray<Side> near(std::vector{Side{}});
      const OnDevice other(1);
      const DeviceArray<Side> far(std::vector{Side{}});
      trade<<<2, 64>>>(far.data(), near.data(), 1);
      const OnDevice first(0);
      trade<<<2, 64>>>(near.data(), far.data(), 1);
      if (cudaDeviceSynchronize() == cudaSuccess) CHECK(near.read()[0].received[127] == 1);
      const OnDevice second(1);
      cudaDeviceSynchronize();
    };
    CHECK(check_every_mutant_races("trade", program) == 9);
  }
}

TEST_CASE("a reduction acquires nothing, and the read-only cache heeds no acquire") {
  const Detecting detecting;
  const DeviceArray<int> message(2);
  const auto run = [&](auto kernel) {
    const DeviceArray<int> flag(std::vector{0});
    kernel<<<2, 1>>>(flag.data(), message.data());
  };
  run(pass_message<Reader::acquires>);
  CHECK(message.read()[1] == 5);
  check_caught("data race", [&] { run(pass_message<Reader::reduces>); });
  check_caught("ld.global.nc", [&] { run(pass_message<Reader::uses_read_only_cache>); });
}
