// SPDX-License-Identifier: MIT
// Tasks: kernels that are not loops over boxes, such as a sort, and how they report bad data.
//
// A task is a plain struct of arguments. A back end's `perform(task, stream)` calls the overload
// `perform(processor, task)` of its kernels, so a program has only the kernels whose headers it includes.
#pragma once

#include "shardwright/core/error.hpp"
#include "shardwright/core/floats.hpp"

namespace shardwright::detail {

/// The first bad value that a kernel met. On a GPU it lies in memory that the host can read at any time.
struct Fault {
  const char* message = nullptr;  ///< a literal of the host's, with `{}` for each value; null if all is well
  const char* call = nullptr;     ///< another, if the message is to begin with the name of a call
  Index value[4] = {};
  unsigned claimed = 0;
};

/// The kernel goes on, but leaves out the access that the value would have led to.
SHARDWRIGHT_HOST_DEVICE inline void report(Fault* fault, const char* message, Index a = 0, Index b = 0,
                                           Index c = 0, Index d = 0, const char* call = nullptr) {
#if defined(__CUDA_ARCH__)
  if (atomicExch(&fault->claimed, 1U) != 0) return;
#else
  if (fault->message != nullptr) return;
#endif
  fault->call = call;
  const Index values[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) fault->value[i] = values[i];
#if defined(__CUDA_ARCH__)
  __threadfence_system();
#endif
  *static_cast<const char* volatile*>(&fault->message) = message;
}

[[gnu::cold, gnu::noinline]] inline std::string to_text(const Fault& fault) {
  std::string words = fault.call == nullptr ? fault.message : text({fault.call, ": ", fault.message});
  for (const Index value : fault.value)
    if (const std::size_t place = words.find("{}"); place != std::string::npos)
      words.replace(place, 2, text({value}));
  return words;
}
[[noreturn, gnu::cold, gnu::noinline]] inline void raise_fault(const Fault& fault, int rank) {
  fail<UsageError>({"rank ", rank, ": ", to_text(fault)});
}

/// Calls `step(i, fault)` for each i below `count`, in any order or all at once.
template <class Step>
struct EachItem {
  Index count = 0;
  Step step;
};
template <class Step>
EachItem(Index, Step) -> EachItem<Step>;

/// One task after another.
template <class First, class Second>
struct Sequence {
  First first;
  Second second;
};

template <class First, class... Rest>
auto sequence_of(const First& first, const Rest&... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return first;
  } else {
    return Sequence<First, decltype(sequence_of(rest...))>{first, sequence_of(rest...)};
  }
}

/// How far a GPU has come with OneLaunch tasks. It is zero before and after.
struct Progress {
  unsigned drawn;
  unsigned done;
};

/// Small tasks that a GPU does in one launch. Launches that share `progress` must not overlap.
template <class Tasks>
struct OneLaunch {
  Progress* progress;
  Tasks tasks;
};

namespace host {

struct Processor {
  Fault* fault;
};

/// What `perform` is on every back end whose memory is the host's.
template <class Task>
void perform_now([[maybe_unused]] const Task& task, int rank) {
  const KeepSubnormals subnormals(true);
  Fault fault;
#if !defined(__CUDA_ARCH__)  // nvcc's pass for the device refuses the vector types, even in host code
  perform(Processor{&fault}, task);
#endif
  if (fault.message != nullptr) raise_fault(fault, rank);
}

}  // namespace host
}  // namespace shardwright::detail
