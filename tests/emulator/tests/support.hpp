// SPDX-License-Identifier: MIT
#pragma once

#include <cuda_runtime_api.h>
#include <doctest/doctest.h>

#include <chrono>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "emulator.hpp"

namespace emulator = shardwright::emulator;

/// Checks that a CUDA or NCCL call returns its success code, which is 0 in both.
#define SUCCEEDS(...) CHECK(static_cast<int>(__VA_ARGS__) == 0)

/// An allocation on the current device.
template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(std::size_t size) : size_(size) {
    SUCCEEDS(cudaMalloc(reinterpret_cast<void**>(&data_), size * sizeof(T)));
  }
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) { write(values); }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  [[nodiscard]] T* data() const { return data_; }

  void write(const std::vector<T>& values) {
    SUCCEEDS(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
    SUCCEEDS(cudaStreamSynchronize(nullptr));
  }

  /// Waits for the blocking streams of the current device, and for no others.
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size_);
    SUCCEEDS(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  T* data_ = nullptr;
  std::size_t size_;
};

class TestStream {
 public:
  explicit TestStream(unsigned flags = cudaStreamNonBlocking) {
    SUCCEEDS(cudaStreamCreateWithFlags(&stream_, flags));
  }
  TestStream(const TestStream&) = delete;
  TestStream& operator=(const TestStream&) = delete;
  ~TestStream() { cudaStreamDestroy(stream_); }
  operator cudaStream_t() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

class TestEvent {
 public:
  explicit TestEvent(unsigned flags = cudaEventDefault) {
    SUCCEEDS(cudaEventCreateWithFlags(&event_, flags));
  }
  TestEvent(const TestEvent&) = delete;
  TestEvent& operator=(const TestEvent&) = delete;
  ~TestEvent() { cudaEventDestroy(event_); }
  operator cudaEvent_t() const { return event_; }

 private:
  cudaEvent_t event_ = nullptr;
};

/// Shortens the deadlock time for a scope.
class Impatience {
 public:
  Impatience() { emulator::set_deadlock_time(std::chrono::milliseconds(50)); }
  Impatience(const Impatience&) = delete;
  Impatience& operator=(const Impatience&) = delete;
  ~Impatience() { emulator::set_deadlock_time(usual_); }

 private:
  std::chrono::milliseconds usual_ = emulator::deadlock_time();
};

/// Makes a device the current one for a scope.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    cudaGetDevice(&usual_);
    cudaSetDevice(device);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() { cudaSetDevice(usual_); }

 private:
  int usual_ = 0;
};

/// Lets devices 0 and 1 reach each other for a scope.
class PeerAccess {
 public:
  PeerAccess() {
    for (const int device : {0, 1}) {
      const OnDevice on(device);
      SUCCEEDS(cudaDeviceEnablePeerAccess(1 - device, 0));
    }
  }
  PeerAccess(const PeerAccess&) = delete;
  PeerAccess& operator=(const PeerAccess&) = delete;
  ~PeerAccess() {
    for (const int device : {0, 1}) {
      const OnDevice on(device);
      cudaDeviceDisablePeerAccess(1 - device);
    }
  }
};

class Seeded {
 public:
  explicit Seeded(int seed) { emulator::set_seed(static_cast<std::uint64_t>(seed)); }
  Seeded(const Seeded&) = delete;
  Seeded& operator=(const Seeded&) = delete;
  ~Seeded() { emulator::set_seed(usual_); }

 private:
  std::uint64_t usual_ = emulator::seed();
};

/// Its first launch would otherwise wait for the device.
template <class... Parameters>
void load(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes{};
  SUCCEEDS(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)));
}

inline constexpr int poison_word = static_cast<int>(0xCDCDCDCDU);

/// Checks that `bug`, with the device's work after it, fails with `expected` in its message; returns the
/// message.
template <class Bug>
std::string check_caught(const std::string& expected, Bug bug) {
  emulator::expect_failure();
  bug();
  CHECK(cudaDeviceSynchronize() != cudaSuccess);
  std::string message = emulator::take_failure();
  CAPTURE(expected);
  CAPTURE(message);
  CHECK(message.find(expected) != std::string::npos);
  return message;
}
