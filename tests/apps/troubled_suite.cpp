// SPDX-License-Identifier: MIT
// A suite that goes wrong in every way, for gpu_check_test.py.
#include <doctest/doctest.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace {

bool is_spoiled = false;

char rank() {
  const char* const setting = std::getenv("SHARDWRIGHT_TEST_PROCESS");
  return setting == nullptr ? '0' : setting[0];
}

void hang() { std::this_thread::sleep_for(std::chrono::hours(1)); }

TEST_CASE("the first passes") {
  const char* const level = std::getenv("NCCL_DEBUG");
  std::printf("rank %c runs with NCCL_DEBUG=%s\n", rank(), level == nullptr ? "" : level);
  CHECK_FALSE(is_spoiled);
  std::this_thread::sleep_for(std::chrono::milliseconds(300));  // so that both ranks have printed
}

TEST_CASE("spoils its process on rank 1") {
  is_spoiled = true;
  REQUIRE(rank() == '0');
  hang();  // as the peer of a rank that failed would
}

TEST_CASE("the next passes") { CHECK_FALSE(is_spoiled); }
TEST_CASE("crashes") { std::abort(); }
TEST_CASE("hangs") { hang(); }
TEST_CASE("skips") { std::_Exit(77); }
TEST_CASE("the last passes") { CHECK_FALSE(is_spoiled); }

}  // namespace
