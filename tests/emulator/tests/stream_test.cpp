// SPDX-License-Identifier: MIT
#include <array>
#include <future>

#include "support.hpp"

namespace {

constexpr int ones = 0x01010101;

void fill_ones(const DeviceArray<int>& array, cudaStream_t stream) {
  SUCCEEDS(cudaMemsetAsync(array.data(), 1, sizeof(int), stream));
}

void copy(const DeviceArray<int>& target, const DeviceArray<int>& source, cudaStream_t stream) {
  SUCCEEDS(cudaMemcpyAsync(target.data(), source.data(), sizeof(int), cudaMemcpyDeviceToDevice, stream));
}

cudaError_t end_and_discard_capture(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  const cudaError_t error = cudaStreamEndCapture(stream, &graph);
  CHECK((graph != nullptr) == (error == cudaSuccess));
  if (graph != nullptr) SUCCEEDS(cudaGraphDestroy(graph));
  cudaGetLastError();
  return error;
}

}  // namespace

TEST_CASE("work runs only when something needs it") {
  const DeviceArray<int> source(1);
  const DeviceArray<int> target(1);
  const TestStream producer;
  const TestStream consumer;
  const TestEvent event;
  fill_ones(source, producer);
  SUCCEEDS(cudaEventRecord(event, producer));
  int expected = poison_word;
  SUBCASE("a missing wait leaves the poison") {}
  SUBCASE("a wait orders the streams") {
    SUCCEEDS(cudaStreamWaitEvent(consumer, event));
    expected = ones;
  }
  SUBCASE("work after the event stays behind") {
    SUCCEEDS(cudaMemsetAsync(source.data(), 2, sizeof(int), producer));
    SUCCEEDS(cudaEventSynchronize(event));
    expected = ones;
  }
  copy(target, source, consumer);
  SUCCEEDS(cudaStreamSynchronize(consumer));
  CHECK(target.read()[0] == expected);
}

TEST_CASE("the legacy stream waits for blocking streams only") {
  const DeviceArray<int> array(1);
  const TestStream non_blocking;
  fill_ones(array, non_blocking);
  CHECK(array.read()[0] == poison_word);
  fill_ones(array, cudaStreamPerThread);
  CHECK(array.read()[0] == ones);
}

TEST_CASE("cudaMemcpy from pageable memory has staged the data, but need not have delivered it") {
  const DeviceArray<int> source(1);
  const DeviceArray<int> target(1);
  const TestStream stream;
  std::array value{7};
  SUCCEEDS(cudaMemcpy(source.data(), value.data(), sizeof value, cudaMemcpyHostToDevice));
  value[0] = 8;
  copy(target, source, stream);
  SUCCEEDS(cudaStreamSynchronize(stream));
  CHECK(target.read()[0] == poison_word);
  CHECK(source.read()[0] == 7);
}

TEST_CASE("an asynchronous copy reads pinned memory late") {
  const DeviceArray<int> array(1);
  int* pinned = nullptr;
  SUCCEEDS(cudaMallocHost(reinterpret_cast<void**>(&pinned), sizeof(int)));
  *pinned = 7;
  SUCCEEDS(cudaMemcpyAsync(array.data(), pinned, sizeof(int), cudaMemcpyHostToDevice));
  *pinned = 8;
  CHECK(array.read()[0] == 8);
  SUCCEEDS(cudaFreeHost(pinned));
}

TEST_CASE("the first query says not ready, and the second makes progress") {
  const DeviceArray<int> array(1);
  const TestStream stream(cudaStreamDefault);
  const TestEvent start;
  const TestEvent end;
  const TestEvent untimed(cudaEventDisableTiming);
  SUCCEEDS(cudaEventQuery(end));
  SUCCEEDS(cudaEventRecord(start, stream));
  fill_ones(array, stream);
  SUCCEEDS(cudaEventRecord(end, stream));
  SUCCEEDS(cudaEventRecord(untimed, stream));
  CHECK(cudaEventQuery(end) == cudaErrorNotReady);
  SUCCEEDS(cudaEventQuery(end));
  CHECK(cudaStreamQuery(nullptr) == cudaErrorNotReady);
  SUCCEEDS(cudaStreamQuery(nullptr));
  SUCCEEDS(cudaGetLastError());
  float milliseconds = -1;
  SUCCEEDS(cudaEventElapsedTime(&milliseconds, start, end));
  CHECK(milliseconds >= 0);
  CHECK(cudaEventElapsedTime(&milliseconds, start, untimed) == cudaErrorInvalidResourceHandle);
  CHECK(cudaGetLastError() == cudaErrorInvalidResourceHandle);
}

TEST_CASE("a long stream, even a destroyed one, runs to its end") {
  const DeviceArray<int> array(1);
  {
    const TestStream stream;
    for (int step = 0; step <= 100'000; ++step)
      cudaMemsetAsync(array.data(), step == 100'000 ? 1 : 0, sizeof(int), stream);
  }
  SUCCEEDS(cudaDeviceSynchronize());
  CHECK(array.read()[0] == ones);
}

TEST_CASE("stale and foreign handles are caught") {
  cudaStream_t destroyed = TestStream();
  check_caught("destroyed", [&] { cudaStreamSynchronize(destroyed); });
  const TestEvent event;
  SUCCEEDS(cudaSetDevice(1));
  CHECK(cudaEventRecord(event, TestStream()) == cudaErrorInvalidResourceHandle);
  CHECK(cudaGetLastError() == cudaErrorInvalidResourceHandle);
  SUCCEEDS(cudaSetDevice(0));
}

TEST_CASE("a host function that blocks holds up its stream, but not a poll") {
  const TestStream stream;
  std::promise<void> gate;
  std::future<void> opened = gate.get_future();
  SUCCEEDS(cudaLaunchHostFunc(
      stream, [](void* future) { static_cast<std::future<void>*>(future)->wait(); }, &opened));
  for (int poll = 0; poll < 10; ++poll) CHECK(cudaStreamQuery(stream) == cudaErrorNotReady);
  gate.set_value();
  SUCCEEDS(cudaStreamSynchronize(stream));
  check_caught("host function",
               [&] { cudaLaunchHostFunc(stream, [](void*) { cudaFree(nullptr); }, nullptr); });
}

TEST_CASE("a capture runs nothing, and each replay runs it all in order") {
  DeviceArray<int> first(std::vector{1});
  const DeviceArray<int> second(1);
  const DeviceArray<int> third(1);
  const TestStream stream;
  const TestStream side;
  const TestEvent event;
  SUCCEEDS(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  SUCCEEDS(cudaEventRecord(event, stream));
  SUCCEEDS(cudaStreamWaitEvent(side, event));
  cudaStreamCaptureStatus status{};
  SUCCEEDS(cudaStreamIsCapturing(side, &status));
  CHECK(status == cudaStreamCaptureStatusActive);
  copy(second, first, side);
  SUCCEEDS(cudaEventRecord(event, side));
  SUCCEEDS(cudaStreamWaitEvent(stream, event));
  copy(third, second, stream);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  SUCCEEDS(cudaStreamEndCapture(stream, &graph));
  SUCCEEDS(cudaGraphInstantiate(&executable, graph));
  SUCCEEDS(cudaGraphDestroy(graph));
  SUCCEEDS(cudaDeviceSynchronize());
  CHECK(third.read()[0] == poison_word);
  for (const int value : {4, 5}) {
    first.write({value});
    SUCCEEDS(cudaGraphLaunch(executable, stream));
    SUCCEEDS(cudaStreamSynchronize(stream));
    CHECK(third.read()[0] == value);
  }
  SUCCEEDS(cudaGraphExecDestroy(executable));
}

TEST_CASE("what is illegal during capture gets its documented error and spoils the capture") {
  const DeviceArray<int> array(1);
  const TestStream stream(cudaStreamDefault);
  const TestStream other;
  const TestEvent event;
  SUCCEEDS(cudaEventRecord(event, other));
  CHECK(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal) == cudaErrorStreamCaptureUnsupported);
  SUCCEEDS(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  void* pointer = nullptr;
  SUBCASE("synchronising") { CHECK(cudaStreamSynchronize(stream) == cudaErrorStreamCaptureUnsupported); }
  SUBCASE("querying") { CHECK(cudaStreamQuery(stream) == cudaErrorStreamCaptureUnsupported); }
  SUBCASE("waiting for the device") { CHECK(cudaDeviceSynchronize() == cudaErrorStreamCaptureUnsupported); }
  SUBCASE("allocating") { CHECK(cudaMalloc(&pointer, 4) == cudaErrorStreamCaptureUnsupported); }
  SUBCASE("allocating on another thread") {
    CHECK(std::async(std::launch::async, [&] { return cudaMalloc(&pointer, 4); }).get() ==
          cudaErrorStreamCaptureUnsupported);
  }
  SUBCASE("the legacy stream") { CHECK(cudaMemset(array.data(), 0, 4) == cudaErrorStreamCaptureImplicit); }
  SUBCASE("an outside event") {
    CHECK(cudaStreamWaitEvent(stream, event) == cudaErrorStreamCaptureIsolation);
  }
  SUBCASE("a captured event") {
    SUCCEEDS(cudaEventRecord(event, stream));
    CHECK(cudaEventQuery(event) == cudaErrorCapturedEvent);
  }
  SUBCASE("another capture") {
    SUCCEEDS(cudaStreamBeginCapture(other, cudaStreamCaptureModeGlobal));
    SUCCEEDS(cudaEventRecord(event, other));
    CHECK(cudaStreamWaitEvent(stream, event) == cudaErrorStreamCaptureMerge);
    CHECK(end_and_discard_capture(other) == cudaErrorStreamCaptureInvalidated);
  }
  CHECK(cudaMemsetAsync(array.data(), 0, 4, stream) == cudaErrorStreamCaptureInvalidated);
  CHECK(end_and_discard_capture(stream) == cudaErrorStreamCaptureInvalidated);
}

TEST_CASE("a capture must end joined and on its own thread, and may ignore other threads") {
  const DeviceArray<int> array(1);
  const TestStream stream;
  const TestStream side;
  const TestEvent event;
  SUCCEEDS(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  SUBCASE("unjoined") {
    SUCCEEDS(cudaEventRecord(event, stream));
    SUCCEEDS(cudaStreamWaitEvent(side, event));
    fill_ones(array, side);
    CHECK(end_and_discard_capture(stream) == cudaErrorStreamCaptureUnjoined);
  }
  SUBCASE("wrong thread") {
    CHECK(std::async(std::launch::async, [&] { return end_and_discard_capture(stream); }).get() ==
          cudaErrorStreamCaptureWrongThread);
  }
  SUBCASE("another thread allocates") {
    std::async(std::launch::async, [] { const DeviceArray<int> unrelated(1); }).get();
    SUCCEEDS(end_and_discard_capture(stream));
  }
}
