// SPDX-License-Identifier: MIT
// The products, on OpenBLAS. Matrices are row-major and may be empty.
#pragma once

#include <cblas.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <string_view>

namespace gpt2 {

/// Each rank is one thread, so OpenBLAS must use no others.
inline void set_up_blas() {
  openblas_set_num_threads(1);
#if defined(__x86_64__)
  if (std::string_view(openblas_get_corename()) == "Prescott" && __builtin_cpu_supports("avx2"))
    std::fputs("gpt2: this OpenBLAS does not know the processor. Set OPENBLAS_CORETYPE=Haswell for speed.\n",
               stderr);
#endif
}

struct Matrix {
  float* data;
  std::int64_t rows;
  std::int64_t columns;

  float* row(std::int64_t i) const { return data + i * columns; }
};

/// out = x w, for `count` rows of x.
inline void multiply(const float* x, std::int64_t count, const Matrix& w, float* out) {
  const auto in = static_cast<blasint>(w.rows), columns = static_cast<blasint>(w.columns);
  if (in == 0 || columns == 0) {
    std::fill_n(out, count * columns, 0.F);
  } else if (count == 1) {
    cblas_sgemv(CblasRowMajor, CblasTrans, in, columns, 1, w.data, columns, x, 1, 0, out, 1);
  } else {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, static_cast<blasint>(count), columns, in, 1, x, in,
                w.data, columns, 0, out, columns);
  }
}

/// out[i] = scale * (row i of w) . x
inline void dot_rows(const Matrix& w, const float* x, float scale, float* out) {
  const auto columns = static_cast<blasint>(w.columns);
  cblas_sgemv(CblasRowMajor, CblasNoTrans, static_cast<blasint>(w.rows), columns, scale, w.data, columns, x,
              1, 0, out, 1);
}

}  // namespace gpt2
