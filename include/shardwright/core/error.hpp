// SPDX-License-Identifier: MIT
// The errors, and the one function that raises them.
#pragma once

#include <concepts>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>

#include "shardwright/core/dims.hpp"

namespace shardwright {

/// The base of everything that the library throws.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
/// A shape, a view or a cut does not fit the call. Nothing was sent or written.
struct ShapeError : Error {
  using Error::Error;
};
/// A call breaks its contract in another way: buffers overlap, or a rank does not exist. Nothing was written.
struct UsageError : Error {
  using Error::Error;
};
/// A size is past one of the library's limits.
struct LimitError : Error {
  using Error::Error;
};
/// Ranks disagree on a call.
struct MismatchError : Error {
  using Error::Error;
};
/// Another rank threw or left.
struct PeerError : Error {
  using Error::Error;
};
/// Another rank did not arrive by the deadline.
struct TimeoutError : PeerError {
  using PeerError::PeerError;
};
/// The engine under a back end failed.
struct BackendError : Error {
  BackendError(const std::string& message, int engine_code) : Error(message), code(engine_code) {}
  int code;  ///< the engine's own error code; the message names the call that returned it
};

namespace detail {

/// One part of a message. It refers to its argument, so it lives only within a call to `text` or `fail`.
class Word {
 public:
  constexpr Word(const char* chars) : kind_(Kind::chars), chars_(chars) {}
  Word(const std::string& chars) : Word(chars.c_str()) {}
  constexpr Word(const Dims& dims) : kind_(Kind::dims), dims_(&dims) {}
  template <std::integral Number>
  constexpr Word(Number number) : kind_(Kind::number), number_(static_cast<Index>(number)) {}

  [[gnu::cold, gnu::noinline]] void append_to(std::string& out) const {
    char digits[24] = "";
    if (kind_ == Kind::number) std::snprintf(digits, sizeof(digits), "%lld", static_cast<long long>(number_));
    out += kind_ == Kind::chars ? chars_ : digits;
    if (kind_ != Kind::dims) return;
    out += "(";
    for (int dim = 0; dim < dims_->count; ++dim) {
      if (dim > 0) out += ", ";
      Word((*dims_)[dim]).append_to(out);
    }
    out += ")";
  }

 private:
  enum class Kind { chars, dims, number } kind_;
  union {
    const char* chars_;
    const Dims* dims_;
    Index number_;
  };
};

[[gnu::noinline]] inline std::string text(std::initializer_list<Word> words) {
  std::string out;
  for (const Word& word : words) word.append_to(out);
  return out;
}

/// Every error leaves through here. Define `SHARDWRIGHT_ON_ERROR(error)`, alike in all translation units, to
/// see it first. Without exceptions, the program ends if that handler returns.
template <class E>
[[noreturn]] void raise(const E& error) {
#if defined(SHARDWRIGHT_ON_ERROR)
  SHARDWRIGHT_ON_ERROR(error);
#endif
#if defined(__cpp_exceptions)
  throw error;
#else
  std::fprintf(stderr, "shardwright: %s\n", error.what());
  std::abort();
#endif
}

/// Not constexpr, so in a constant expression the compiler stops at the call and shows its words.
template <class E>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::initializer_list<Word> words) {
  raise(E(text(words)));
}

[[noreturn, gnu::cold, gnu::noinline]] inline void fail_out_of_memory() {
  fail<LimitError>({"out of memory: the host has too little left for this call."});
}

/// Returns `work()`, or if that throws an `E`, `handle(error)`.
template <class E>
decltype(auto) catching(const auto& work, [[maybe_unused]] const auto& handle) {
#if defined(__cpp_exceptions)
  try {
    return work();
  } catch (E& error) {
    return handle(error);
  }
#else
  return work();
#endif
}

/// Returns `work()`. Memory that runs out within it, as in a standard container, is a LimitError.
auto with_memory_limit(const auto& work) {
  return catching<std::bad_alloc>(work, [](std::bad_alloc&) -> decltype(work()) { fail_out_of_memory(); });
}

}  // namespace detail
}  // namespace shardwright
