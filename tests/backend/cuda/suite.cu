// SPDX-License-Identifier: MIT
// One of the typed suites, or the conformance runner, compiled for the GPU.
#include SHARDWRIGHT_HARNESS

#include SHARDWRIGHT_SUITE
