// SPDX-License-Identifier: MIT
// It runs without a GPU.
#include <shardwright/nccl.cuh>

int main() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version / 10000 == NCCL_MAJOR ? 0 : 1;
}
