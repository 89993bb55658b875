// SPDX-License-Identifier: MIT
#include "limits.hpp"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace bench {
namespace {

template <class... Term>
void stream_sum(float* to, std::size_t bytes, const Term*... terms) {
  const std::size_t count = bytes / sizeof(float);
  std::size_t done = 0;
#if defined(__AVX512F__)
  for (; done + 16 <= count; done += 16) _mm512_stream_ps(to + done, (... + _mm512_loadu_ps(terms + done)));
#elif defined(__AVX__)
  for (; done + 8 <= count; done += 8) _mm256_stream_ps(to + done, (... + _mm256_loadu_ps(terms + done)));
#elif defined(__SSE2__)
  for (; done + 4 <= count; done += 4) _mm_stream_ps(to + done, (... + _mm_loadu_ps(terms + done)));
#endif
#if defined(__SSE2__)
  _mm_sfence();
#endif
  for (; done < count; ++done) to[done] = (... + terms[done]);
}

}  // namespace

void streaming_copy(float* to, const float* from, std::size_t bytes) { stream_sum(to, bytes, from); }

void streaming_add(float* to, const float* first, const float* second, std::size_t bytes) {
  stream_sum(to, bytes, first, second);
}

}  // namespace bench
