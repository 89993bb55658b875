// SPDX-License-Identifier: MIT
#include "interpreter.hpp"

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <chrono>

namespace shardwright::python {

bool is_interrupted() {
  using Clock = std::chrono::steady_clock;
  static Clock::time_point next;  // only the main thread comes to it
  if (::gettid() != ::getpid() || Clock::now() < next) return false;
  next = Clock::now() + std::chrono::milliseconds(20);
  const nanobind::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

void lock_without_gil(std::recursive_mutex& mutex) {
  if (PyGILState_Check() == 0) return mutex.lock();
  const nanobind::gil_scoped_release released;
  mutex.lock();
}

}  // namespace shardwright::python
