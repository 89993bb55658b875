// SPDX-License-Identifier: MIT
// All that the native code needs of Python, so that it builds without Python's headers.
#pragma once

#include <mutex>

namespace shardwright::python {

/// On the main thread, runs the signal handlers now and then. True if one raised: its exception is then set,
/// and stays so until the call returns to Python.
bool is_interrupted();

/// A thread that held the GIL while it waited could keep the mutex's owner from `is_interrupted`.
void lock_without_gil(std::recursive_mutex& mutex);

}  // namespace shardwright::python
