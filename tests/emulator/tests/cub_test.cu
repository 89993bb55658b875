// SPDX-License-Identifier: MIT
#include <thrust/copy.h>
#include <thrust/device_vector.h>
#include <thrust/fill.h>

#include <algorithm>
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_segmented_sort.cuh>
#include <numeric>
#include <random>

#include "support.hpp"

namespace {

std::vector<int> random_values(int count, unsigned limit) {
  std::mt19937 random(count);
  std::vector<int> values(count);
  for (int& value : values) value = static_cast<int>(random() % limit);
  return values;
}

/// Calls a CUB algorithm to size its scratch memory, then to run.
template <class Algorithm>
void run(Algorithm algorithm) {
  std::size_t bytes = 0;
  SUCCEEDS(algorithm(nullptr, bytes));
  const DeviceArray<char> scratch(bytes);
  SUCCEEDS(algorithm(scratch.data(), bytes));
  SUCCEEDS(cudaDeviceSynchronize());
}

constexpr int threads = 128;
constexpr int items = 4;

__global__ void sort_and_scan(int* values) {
  using Load = cub::BlockLoad<int, threads, items, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Sort = cub::BlockRadixSort<int, threads, items>;
  using Scan = cub::BlockScan<int, threads>;
  __shared__ Load::TempStorage load;
  __shared__ Sort::TempStorage sort;
  __shared__ Scan::TempStorage scan;
  int own[items];
  Load(load).Load(values, own);
  Sort(sort).Sort(own);
  Scan(scan).InclusiveSum(own, own);
  for (int item = 0; item < items; ++item) values[threadIdx.x * items + item] = own[item];
}

}  // namespace

TEST_CASE("CUB's block load, radix sort and scan") {
  std::vector<int> expected = random_values(threads * items, 100'000);
  const DeviceArray<int> values(expected);
  sort_and_scan<<<1, threads>>>(values.data());
  std::sort(expected.begin(), expected.end());
  std::inclusive_scan(expected.begin(), expected.end(), expected.begin());
  CHECK(values.read() == expected);
}

TEST_CASE("DeviceScan") {
  for (const int count : {1, 5000, 200'000}) {
    std::vector<int> expected = random_values(count, 100);
    const DeviceArray<int> source(expected);
    const DeviceArray<int> target(count);
    run([&](void* scratch, std::size_t& bytes) {
      return cub::DeviceScan::ExclusiveSum(scratch, bytes, source.data(), target.data(), count);
    });
    std::exclusive_scan(expected.begin(), expected.end(), expected.begin(), 0);
    CHECK(target.read() == expected);
  }
}

TEST_CASE("DeviceRadixSort is stable") {
  for (const int count : {300, 30'000}) {
    const std::vector<int> unsorted = random_values(count, 1000);
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    const DeviceArray<int> keys(unsorted);
    const DeviceArray<int> values(order);
    const DeviceArray<int> sorted_keys(count);
    const DeviceArray<int> sorted_values(count);
    run([&](void* scratch, std::size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys.data(), sorted_keys.data(), values.data(),
                                             sorted_values.data(), count);
    });
    std::stable_sort(order.begin(), order.end(),
                     [&](int first, int second) { return unsorted[first] < unsorted[second]; });
    CHECK(sorted_values.read() == order);
  }
}

TEST_CASE("DeviceSegmentedSort") {
  // From some hundreds of segments on, CUB first partitions them by size.
  for (const int segments : {5, 600}) {
    std::vector<int> offsets = random_values(segments + 1, 40);
    offsets[1] = 7000;
    std::exclusive_scan(offsets.begin(), offsets.end(), offsets.begin(), 0);
    const int count = offsets.back();
    std::vector<int> expected = random_values(count, 1U << 30);
    const DeviceArray<int> bounds(offsets);
    const DeviceArray<int> source(expected);
    const DeviceArray<int> target(count);
    run([&](void* scratch, std::size_t& bytes) {
      return cub::DeviceSegmentedSort::SortKeys(scratch, bytes, source.data(), target.data(), count, segments,
                                                bounds.data(), bounds.data() + 1);
    });
    for (int segment = 0; segment < segments; ++segment)
      std::sort(expected.begin() + offsets[segment], expected.begin() + offsets[segment + 1]);
    CHECK(target.read() == expected);
  }
}

TEST_CASE("DeviceHistogram") {
  constexpr int count = 20'001;
  for (const int bins : {7, 300}) {
    const std::vector<int> values = random_values(count, bins);
    const DeviceArray<int> samples(values);
    const DeviceArray<int> histogram(bins);
    run([&](void* scratch, std::size_t& bytes) {
      return cub::DeviceHistogram::HistogramEven(scratch, bytes, samples.data(), histogram.data(), bins + 1,
                                                 0, bins, count);
    });
    std::vector<int> expected(bins);
    for (const int value : values) ++expected[value];
    CHECK(histogram.read() == expected);
  }
}

TEST_CASE("thrust::device_vector") {
  thrust::device_vector<int> first(1000, 3);
  thrust::fill(first.begin() + 500, first.end(), 4);
  const thrust::device_vector<int> second = first;
  std::vector<int> host(1000);
  thrust::copy(second.begin(), second.end(), host.begin());
  CHECK(std::accumulate(host.begin(), host.end(), 0) == 3500);
  CHECK(static_cast<int>(second[999]) == 4);
}
