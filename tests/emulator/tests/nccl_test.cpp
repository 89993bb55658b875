// SPDX-License-Identifier: MIT
#include <nccl.h>

#include <array>
#include <deque>
#include <functional>
#include <latch>
#include <thread>

#include "support.hpp"

namespace {

struct Rank {
  int index;
  ncclComm_t communicator;
  cudaStream_t stream;
};

ncclResult_t settle(ncclComm_t communicator) {
  ncclResult_t status = ncclInProgress;
  while (status == ncclInProgress && ncclCommGetAsyncError(communicator, &status) == ncclSuccess) {
  }
  return status;
}

/// Runs `body` on a thread for each rank. The communicators last until every rank has returned.
void on_ranks(int ranks, const std::function<void(Rank&)>& body, bool blocking = true) {
  ncclUniqueId id{};
  SUCCEEDS(ncclGetUniqueId(&id));
  std::latch ready(ranks);
  std::latch done(ranks);
  std::deque<std::jthread> threads;
  for (int index = 0; index < ranks; ++index) {
    threads.emplace_back([&, index] {
      SUCCEEDS(cudaSetDevice(index));
      const TestStream stream;
      Rank rank{index, nullptr, stream};
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = blocking ? 1 : 0;
      CHECK(ncclCommInitRankConfig(&rank.communicator, ranks, id, index, &config) ==
            (blocking ? ncclSuccess : ncclInProgress));
      SUCCEEDS(settle(rank.communicator));
      ready.arrive_and_wait();
      body(rank);
      done.arrive_and_wait();
      SUCCEEDS(ncclCommDestroy(rank.communicator));
    });
  }
}

/// Two ranks that one thread drives, so that the order of their calls is certain.
struct Pair {
  Pair() {
    SUCCEEDS(ncclCommInitAll(communicators.data(), 2, nullptr));
    for (const int device : {1, 0}) {
      SUCCEEDS(cudaSetDevice(device));
      arrays.emplace_front(std::vector<int>(8, device + 1));
    }
  }
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;
  ~Pair() {
    for (ncclComm_t communicator : communicators) ncclCommAbort(communicator);
  }

  ncclResult_t send(int rank, std::size_t count = 4, ncclDataType_t type = ncclInt32) {
    return ncclSend(arrays[rank].data(), count, type, 1 - rank, communicators.at(rank), nullptr);
  }
  ncclResult_t receive(int rank, std::size_t count = 4) {
    return ncclRecv(arrays[rank].data() + 4, count, ncclInt32, 1 - rank, communicators.at(rank), nullptr);
  }
  ncclResult_t reduce(int rank, const void* source, void* target, std::size_t count = 4,
                      ncclRedOp_t reduction = ncclSum) {
    return ncclAllReduce(source, target, count, ncclInt32, reduction, communicators.at(rank), nullptr);
  }
  ncclResult_t reduce(int rank, std::size_t count = 4, ncclRedOp_t reduction = ncclSum) {
    return reduce(rank, arrays[rank].data(), arrays[rank].data(), count, reduction);
  }

  std::array<ncclComm_t, 2> communicators{};
  std::deque<DeviceArray<int>> arrays;
};

std::vector<int> numbers(int count, int first, int step = 1) {
  std::vector<int> values(count);
  for (int index = 0; index < count; ++index) values[index] = first + index * step;
  return values;
}

template <class T>
std::vector<T> finish(const Rank& rank, const DeviceArray<T>& array) {
  SUCCEEDS(cudaStreamSynchronize(rank.stream));
  return array.read();
}

template <class T>
void check_reductions(ncclDataType_t type) {
  on_ranks(2, [&](Rank& rank) {
    const DeviceArray<T> source(std::vector{T(rank.index == 0 ? 2.0F : 6.0F)});
    const DeviceArray<T> target(1);
    constexpr std::array expected{8.0F, 12.0F, 6.0F, 2.0F, 4.0F};
    for (const ncclRedOp_t reduction : {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg}) {
      SUCCEEDS(
          ncclAllReduce(source.data(), target.data(), 1, type, reduction, rank.communicator, rank.stream));
      CHECK(static_cast<float>(finish(rank, target)[0]) == expected.at(reduction));
    }
  });
}

}  // namespace

TEST_CASE("each collective puts every element in its place") {
  for (const int ranks : {1, 2, 3, 16}) {
    on_ranks(ranks, [ranks](Rank& rank) {
      const int own = rank.index;
      const int triangle = ranks * (ranks - 1) / 2;
      const DeviceArray<int> source(numbers(ranks, 100 * own));
      DeviceArray<int> target(ranks);
      SUCCEEDS(ncclAlltoAll(source.data(), target.data(), 1, ncclInt32, rank.communicator, rank.stream));
      CHECK(finish(rank, target) == numbers(ranks, own, 100));
      SUCCEEDS(ncclAllGather(source.data(), target.data(), 1, ncclInt32, rank.communicator, rank.stream));
      CHECK(finish(rank, target) == numbers(ranks, 0, 100));
      SUCCEEDS(ncclAllReduce(source.data(), target.data(), ranks, ncclInt32, ncclSum, rank.communicator,
                             rank.stream));
      CHECK(finish(rank, target) == numbers(ranks, 100 * triangle, ranks));
      SUCCEEDS(ncclBroadcast(source.data(), target.data(), ranks, ncclInt32, ranks - 1, rank.communicator,
                             rank.stream));
      CHECK(finish(rank, target) == numbers(ranks, 100 * (ranks - 1)));

      target.write(numbers(ranks, own));
      SUCCEEDS(ncclReduceScatter(target.data(), target.data() + own, 1, ncclInt32, ncclSum, rank.communicator,
                                 rank.stream));
      SUCCEEDS(
          ncclAllGather(target.data() + own, target.data(), 1, ncclInt32, rank.communicator, rank.stream));
      CHECK(finish(rank, target) == numbers(ranks, triangle, ranks));
      CHECK(emulator::counters().collectives() == 6);
      CHECK(emulator::counters().all_gathers == 2);
    });
  }
}

TEST_CASE("every type has every reduction, fp8 from compute capability 9.0") {
  check_reductions<std::int8_t>(ncclInt8);
  check_reductions<std::uint8_t>(ncclUint8);
  check_reductions<std::int32_t>(ncclInt32);
  check_reductions<std::uint32_t>(ncclUint32);
  check_reductions<std::int64_t>(ncclInt64);
  check_reductions<std::uint64_t>(ncclUint64);
  check_reductions<__half>(ncclFloat16);
  check_reductions<__nv_bfloat16>(ncclBfloat16);
  check_reductions<float>(ncclFloat32);
  check_reductions<double>(ncclFloat64);
  const Pair pair;
  int* data = pair.arrays[0].data();
  CHECK(ncclAllReduce(data, data, 1, ncclFloat8e4m3, ncclSum, pair.communicators[0], nullptr) ==
        ncclInvalidArgument);
  emulator::set_compute_capability(90);
  check_reductions<__nv_fp8_e4m3>(ncclFloat8e4m3);
  check_reductions<__nv_fp8_e5m2>(ncclFloat8e5m2);
  emulator::set_compute_capability(80);
}

TEST_CASE("a float sum is not in rank order, but is the same on all ranks") {
  on_ranks(3, [](Rank& rank) {
    constexpr std::array terms{1e8F, -1e8F, 1.0F};
    const DeviceArray<float> array(std::vector(2, terms.at(rank.index)));
    SUCCEEDS(
        ncclAllReduce(array.data(), array.data(), 2, ncclFloat32, ncclSum, rank.communicator, rank.stream));
    CHECK(finish(rank, array) == std::vector{0.0F, 0.0F});
  });
}

TEST_CASE("an integer average wraps before it divides") {
  on_ranks(2, [](Rank& rank) {
    const DeviceArray<std::int8_t> array(std::vector<std::int8_t>{100});
    SUCCEEDS(ncclAllReduce(array.data(), array.data(), 1, ncclInt8, ncclAvg, rank.communicator, rank.stream));
    CHECK(finish(rank, array)[0] == -28);
  });
}

TEST_CASE("a float average on one rank can miss its tail, as in NCCL 2.28") {
  on_ranks(1, [](Rank& rank) {
    for (const std::size_t count : {4096, 4097, 4098}) {
      const DeviceArray<float> source(std::vector(count, 1.0F));
      const DeviceArray<float> target(count);
      SUCCEEDS(ncclAllReduce(source.data(), target.data(), count, ncclFloat32, ncclAvg, rank.communicator,
                             rank.stream));
      const std::vector<float> result = finish(rank, target);
      CHECK(result[4095] == 1.0F);
      CHECK((result.back() == 1.0F) == (count != 4097));
    }
  });
}

TEST_CASE("grouped sends and receives match in order, and replay from a graph") {
  on_ranks(3, [](Rank& rank) {
    DeviceArray<int> source(3);
    const DeviceArray<int> target(3);
    const int next = (rank.index + 1) % 3;
    const int previous = (rank.index + 2) % 3;
    SUCCEEDS(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeThreadLocal));
    SUCCEEDS(ncclGroupStart());
    SUCCEEDS(ncclSend(source.data(), 1, ncclInt32, next, rank.communicator, rank.stream));
    SUCCEEDS(ncclSend(source.data() + 1, 2, ncclInt32, next, rank.communicator, rank.stream));
    SUCCEEDS(ncclRecv(target.data(), 1, ncclInt32, previous, rank.communicator, rank.stream));
    SUCCEEDS(ncclRecv(target.data() + 1, 2, ncclInt32, previous, rank.communicator, rank.stream));
    SUCCEEDS(ncclGroupEnd());
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    SUCCEEDS(cudaStreamEndCapture(rank.stream, &graph));
    SUCCEEDS(cudaGraphInstantiate(&executable, graph));
    for (const int round : {0, 100}) {
      source.write(numbers(3, round + 10 * rank.index));
      SUCCEEDS(cudaGraphLaunch(executable, rank.stream));
      CHECK(finish(rank, target) == numbers(3, round + 10 * previous));
    }
    SUCCEEDS(cudaGraphExecDestroy(executable));
    SUCCEEDS(cudaGraphDestroy(graph));
    const emulator::Counters counters = emulator::counters();
    CHECK(counters.groups == 1);
    CHECK(counters.sends == 2);
    CHECK(counters.bytes_sent == 12);
    CHECK(counters.bytes_received == 12);
  });
}

TEST_CASE("polling waits for a late peer, then runs that peer's earlier work for it") {
  Pair pair;
  SUCCEEDS(pair.receive(0));
  for (int poll = 0; poll < 10; ++poll) CHECK(cudaStreamQuery(nullptr) == cudaErrorNotReady);
  SUCCEEDS(cudaSetDevice(1));
  SUCCEEDS(cudaMemset(pair.arrays[1].data(), 0, 4));
  SUCCEEDS(pair.send(1));
  SUCCEEDS(cudaSetDevice(0));
  SUCCEEDS(cudaStreamQuery(nullptr));
  CHECK(pair.arrays[0].read() == std::vector{1, 1, 1, 1, 0, 2, 2, 2});
}

TEST_CASE("mismatched calls are caught") {
  Pair pair;
  check_caught("mismatch", [&] { pair.send(0, 4), pair.receive(1, 3); });
  check_caught("mismatch", [&] { pair.send(0, 0), pair.receive(1, 1); });
  check_caught("mismatch", [&] { pair.send(0, 4, ncclFloat32), pair.receive(1); });
  check_caught("mismatch", [&] { pair.reduce(0, 4), pair.reduce(1, 2); });
  check_caught("mismatch", [&] { pair.reduce(0, 4, ncclMax), pair.reduce(1, 4, ncclMin); });
  pair.reduce(0), pair.reduce(1);
  CHECK(pair.arrays[0].read()[0] == 3);
}

TEST_CASE("bad buffers and streams are caught") {
  Pair pair;
  int* own = pair.arrays[0].data();
  std::array<int, 4> host{};
  check_caught("out of bounds", [&] { pair.send(0, 9); });
  check_caught("host pointer", [&] { pair.reduce(0, host.data(), own); });
  check_caught("memory of device 1", [&] { pair.reduce(0, pair.arrays[1].data(), own); });
  check_caught("in-place", [&] { pair.reduce(0, own, own + 1); });
  check_caught("in-place",
               [&] { ncclAllGather(own + 2, own, 2, ncclInt32, pair.communicators[0], nullptr); });
  check_caught("in-place", [&] { ncclAlltoAll(own, own, 2, ncclInt32, pair.communicators[0], nullptr); });
  check_caught("overlap those of",
               [&] { ncclGroupStart(), pair.send(0, 5), pair.receive(0), ncclGroupEnd(); });
  check_caught("itself", [&] { ncclSend(own, 1, ncclInt32, 0, pair.communicators[0], nullptr); });
  check_caught("stream of device 0",
               [&] { ncclSend(nullptr, 0, ncclInt32, 0, pair.communicators[1], TestStream()); });
}

TEST_CASE("an invalid argument spoils its group, but not the communicator") {
  Pair pair;
  SUCCEEDS(ncclGroupStart());
  SUCCEEDS(pair.send(0));
  CHECK(ncclSend(pair.arrays[0].data(), 1, ncclInt32, 2, pair.communicators[0], nullptr) ==
        ncclInvalidArgument);
  CHECK(ncclGroupEnd() == ncclInvalidArgument);
  CHECK(std::string(ncclGetLastError(nullptr)).find("peer") != std::string::npos);
  CHECK(ncclGroupEnd() == ncclInvalidUsage);
  pair.reduce(0), pair.reduce(1);
  CHECK(pair.arrays[0].read()[0] == 3);
}

TEST_CASE("a provable deadlock is caught at once") {
  Pair pair;
  const auto cross = [&] { pair.send(0), pair.receive(0), pair.send(1), pair.receive(1); };
  check_caught("behind other work", cross);
  check_caught("behind other work", [&] {
    cross();
    CHECK(cudaStreamQuery(nullptr) == cudaErrorNotReady);
    CHECK(cudaStreamQuery(nullptr) == cudaErrorLaunchTimeout);
  });
  Pair other;
  check_caught("behind other work",
               [&] { pair.reduce(0), other.reduce(0), other.reduce(1), pair.reduce(1); });
  SUCCEEDS(ncclCommAbort(std::exchange(pair.communicators[1], nullptr)));
  CHECK(check_caught("is gone", [&] { pair.reduce(0); }).find("nothing has moved") == std::string::npos);
}

TEST_CASE("a peer that never comes is a deadlock after the set time") {
  const Impatience impatience;
  Pair pair;
  check_caught("has not made the matching call", [&] { pair.send(0, 0); });
  ncclUniqueId id{};
  ncclComm_t lonely = nullptr;
  SUCCEEDS(ncclGetUniqueId(&id));
  check_caught("waits for other ranks", [&] { ncclCommInitRank(&lonely, 2, id, 0); });
  SUCCEEDS(ncclCommAbort(lonely));
}

TEST_CASE("an injected error stalls the work until an abort releases it") {
  Pair pair;
  pair.reduce(0), pair.reduce(1);
  emulator::inject_async_error(pair.communicators[0], ncclRemoteError);
  for (int poll = 0; poll < 3; ++poll) CHECK(cudaStreamQuery(nullptr) == cudaErrorNotReady);
  CHECK(settle(pair.communicators[0]) == ncclRemoteError);
  SUCCEEDS(settle(pair.communicators[1]));
  CHECK(pair.reduce(0) == ncclRemoteError);
  ncclComm_t aborted = std::exchange(pair.communicators[0], nullptr);
  const std::jthread watchdog([&] { SUCCEEDS(ncclCommAbort(aborted)); });
  SUCCEEDS(cudaStreamSynchronize(nullptr));
  CHECK(pair.arrays[0].read()[0] == 1);
  check_caught("destroyed", [&] { settle(aborted); });
}

TEST_CASE("ending a communicator waits for the graphs that hold it, but an abort stops its work at once") {
  const Impatience impatience;
  for (const auto end : {ncclCommFinalize, ncclCommDestroy, ncclCommAbort}) {
    Pair pair;
    const TestStream stream;
    cudaGraph_t graph = nullptr;
    SUCCEEDS(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    SUCCEEDS(ncclSend(pair.arrays[0].data(), 1, ncclInt32, 1, pair.communicators[0], stream));
    SUCCEEDS(cudaStreamEndCapture(stream, &graph));
    if (end == ncclCommAbort) SUCCEEDS(pair.reduce(0));
    check_caught("a graph still holds", [&] { end(pair.communicators[0]); });
    if (end != ncclCommFinalize) pair.communicators[0] = nullptr;
    SUCCEEDS(cudaGraphDestroy(graph));
  }
}

TEST_CASE("an abort waits for the device, so one that another communicator holds up needs a group") {
  const Impatience impatience;
  for (const bool grouped : {true, false}) {
    Pair idle;
    Pair stuck;
    SUCCEEDS(stuck.reduce(0));
    const auto abort_first = [&] { return ncclCommAbort(std::exchange(idle.communicators[0], nullptr)); };
    if (grouped) {
      SUCCEEDS(ncclGroupStart());
      SUCCEEDS(abort_first());
      SUCCEEDS(ncclCommAbort(std::exchange(stuck.communicators[0], nullptr)));
      SUCCEEDS(ncclGroupEnd());
    } else {
      check_caught("has not made the matching call", abort_first);
    }
  }
}

TEST_CASE("a child has its parent's abort flag if the parent has splitShare") {
  ncclUniqueId id{};
  SUCCEEDS(ncclGetUniqueId(&id));
  std::array<ncclComm_t, 3> family{};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.splitShare = 1;
  SUCCEEDS(ncclCommInitRankConfig(family.data(), 1, id, 0, &config));
  config.splitShare = 0;
  SUCCEEDS(ncclCommSplit(family[0], 0, 0, &family[1], &config));
  SUCCEEDS(ncclCommSplit(family[1], 0, 0, &family[2], &config));
  const DeviceArray<int> array(1);
  const auto reduce = [&] {
    return ncclAllReduce(array.data(), array.data(), 1, ncclInt32, ncclSum, family[0], nullptr);
  };
  SUCCEEDS(ncclCommAbort(family[2]));
  SUCCEEDS(reduce());
  SUCCEEDS(ncclCommAbort(family[1]));
  check_caught("shares its abort flag", reduce);
  SUCCEEDS(ncclCommAbort(family[0]));
}

TEST_CASE("a lazy connection keeps the host until the peer has come, the first time only") {
  const Impatience impatience;
  emulator::set_connects_lazily(true);
  Pair pair;
  check_caught("first use of a connection", [&] { pair.send(0); });
  SUCCEEDS(pair.receive(1));
  SUCCEEDS(pair.send(0));
  emulator::set_connects_lazily(false);
}

TEST_CASE("a non-blocking call is not on the stream until it has been polled to success") {
  on_ranks(
      2,
      [](Rank& rank) {
        const DeviceArray<int> sum(std::vector{1});
        const DeviceArray<int> copies(2);
        CHECK(ncclAllReduce(sum.data(), sum.data(), 1, ncclInt32, ncclSum, rank.communicator, rank.stream) ==
              ncclInProgress);
        SUCCEEDS(cudaMemcpyAsync(copies.data(), sum.data(), 4, cudaMemcpyDefault, rank.stream));
        SUCCEEDS(settle(rank.communicator));
        SUCCEEDS(cudaMemcpyAsync(copies.data() + 1, sum.data(), 4, cudaMemcpyDefault, rank.stream));
        CHECK(ncclCommFinalize(rank.communicator) == ncclInProgress);
        SUCCEEDS(settle(rank.communicator));
        CHECK(finish(rank, copies) == std::vector{1, 2});
      },
      false);
  on_ranks(
      1,
      [](Rank& rank) {
        const DeviceArray<int> array(1);
        const auto reduce = [&] {
          ncclAllReduce(array.data(), array.data(), 1, ncclInt32, ncclSum, rank.communicator, rank.stream);
        };
        check_caught("non-blocking", [&] { reduce(), reduce(); });
        SUCCEEDS(settle(rank.communicator));
      },
      false);
}

TEST_CASE("a split groups by color and orders by key") {
  for (const bool blocking : {true, false}) {
    on_ranks(
        5,
        [blocking](Rank& rank) {
          ncclComm_t child = nullptr;
          const int color = rank.index == 4 ? NCCL_SPLIT_NOCOLOR : rank.index % 2;
          SUCCEEDS(ncclCommSplit(rank.communicator, color, -rank.index, &child, nullptr));
          if (!blocking) CHECK(child == nullptr);
          SUCCEEDS(settle(rank.communicator));
          CHECK((child == nullptr) == (rank.index == 4));
          if (child == nullptr) return;
          std::array<int, 3> facts{};
          SUCCEEDS(ncclCommCount(child, facts.data()));
          SUCCEEDS(ncclCommUserRank(child, &facts[1]));
          SUCCEEDS(ncclCommCuDevice(child, &facts[2]));
          CHECK(facts == std::array{2, 1 - rank.index / 2, rank.index});
          const DeviceArray<int> own(std::vector{rank.index});
          const DeviceArray<int> all(2);
          CHECK(ncclAllGather(own.data(), all.data(), 1, ncclInt32, child, rank.stream) ==
                (blocking ? ncclSuccess : ncclInProgress));
          SUCCEEDS(settle(child));
          CHECK(finish(rank, all) == std::vector{color + 2, color});
          SUCCEEDS(ncclCommDestroy(child));
        },
        blocking);
  }
}

TEST_CASE("one thread can make several ranks in a group, but not two on one device") {
  for (const int second_device : {1, 0}) {
    ncclUniqueId id{};
    std::array<ncclComm_t, 2> communicators{};
    SUCCEEDS(ncclGetUniqueId(&id));
    SUCCEEDS(ncclGroupStart());
    SUCCEEDS(cudaSetDevice(second_device));
    SUCCEEDS(ncclCommInitRank(&communicators[1], 2, id, 1));
    SUCCEEDS(cudaSetDevice(0));
    SUCCEEDS(ncclCommInitRank(communicators.data(), 2, id, 0));
    CHECK(ncclGroupEnd() == (second_device == 1 ? ncclSuccess : ncclInvalidUsage));
    for (ncclComm_t communicator : communicators) SUCCEEDS(ncclCommAbort(communicator));
  }
}
