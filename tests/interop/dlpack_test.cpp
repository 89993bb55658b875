// SPDX-License-Identifier: MIT
// DLPack's rules, on tensors that are described by hand.
#include <complex>
#include <shardwright/dlpack.hpp>

#include "support/checks.hpp"

struct Pixel {
  float channel[4];
};
template <>
inline constexpr DLDataType shardwright::dlpack_type<Pixel> = {kDLFloat, 32, 4};

namespace {

namespace sw = shardwright;
using testing::check_mentions, testing::error_of;

template <class T>
constexpr bool is_called(int code, int bits) {
  return sw::dlpack_type<T>.code == code && sw::dlpack_type<T>.bits == bits && sw::dlpack_type<T>.lanes == 1;
}
static_assert(is_called<std::int8_t>(kDLInt, 8) && is_called<std::uint64_t>(kDLUInt, 64) &&
              is_called<sw::Half>(kDLFloat, 16) && is_called<sw::BFloat16>(kDLBfloat, 16) &&
              is_called<double>(kDLFloat, 64) && is_called<std::complex<double>>(kDLComplex, 128));

/// A 2x3 matrix of floats, with null strides.
struct Given {
  float data[24] = {};
  std::int64_t shape[2] = {2, 3};
  DLTensor tensor = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0};

  template <class E = sw::UsageError>
  std::string refusal(DLDevice device = {kDLCPU, 0}) const {
    return error_of<E>([&] { sw::from_dlpack<float, 2>(tensor, device); });
  }
};

TEST_CASE_FIXTURE(Given, "null strides are row-major, strides count elements, and the offset counts bytes") {
  CHECK(&sw::from_dlpack<float, 2>(tensor)(1, 2) == data + 5);
  std::int64_t strides[] = {-1, 4};
  tensor.strides = strides;
  tensor.byte_offset = 12;
  const auto view = sw::from_dlpack<const float, 2>(tensor);
  CHECK(view.shape() == sw::Shape{2, 3});
  CHECK(&view(1, 2) == data + 3 - 1 + 8);
}

TEST_CASE_FIXTURE(Given, "an empty tensor needs no data, and a scalar no shape") {
  tensor.data = nullptr;
  check_mentions(refusal(), {"(2, 3)", "data is null"});
  shape[0] = 0;
  CHECK(sw::from_dlpack<float, 2>(tensor).shape() == sw::Shape{0, 3});
  tensor.shape = nullptr;
  check_mentions(refusal(), {"shape is null"});
  tensor.data = data + 1;
  tensor.ndim = 0;
  CHECK(&sw::from_dlpack<float, 0>(tensor)() == data + 1);
}

TEST_CASE_FIXTURE(Given, "another element type is refused by name") {
  const std::pair<DLDataType, const char*> others[] = {{{kDLInt, 32, 1}, "int32"},
                                                       {{kDLFloat, 16, 1}, "float16"},
                                                       {{10, 8, 1}, "float8_e4m3fn"},
                                                       {{17, 4, 1}, "type code 17 of 4 bits"},
                                                       {{kDLFloat, 32, 4}, "float32 in 4 lanes"}};
  for (const auto& [type, name] : others) {
    tensor.dtype = type;
    check_mentions(refusal(), {(std::string("holds ") + name + ",").c_str(), "float32 was asked for"});
  }
  CHECK(sw::from_dlpack<Pixel, 2>(tensor)(1, 1).channel == data + 16);
}

TEST_CASE_FIXTURE(Given, "a wrong rank, extent or alignment is refused") {
  tensor.byte_offset = 2;
  check_mentions(refusal(), {"offset 2", "aligned to 4"});
  shape[0] = -2;
  check_mentions(refusal<sw::ShapeError>(), {"(-2, 3)", "negative"});
  shape[0] = std::int64_t{1} << 59;
  check_mentions(refusal<sw::LimitError>(), {"too large"});
  tensor.ndim = 9;
  check_mentions(refusal<sw::ShapeError>(), {"has 9 dimensions", "2 were asked for"});
}

TEST_CASE_FIXTURE(Given, "memory is accepted only where it can be addressed") {
  check_mentions(refusal({kDLCUDA, 1}), {"is on the CPU", "wanted on CUDA device 1"});
  tensor.device = {kDLCUDA, 1};
  CHECK(sw::from_dlpack<float, 2>(tensor, {kDLCUDA, 1}).data() == data);
  check_mentions(refusal(), {"is on CUDA device 1", "wanted on the CPU"});
  check_mentions(refusal({kDLCUDA, 0}), {"is on CUDA device 1", "wanted on CUDA device 0"});
  tensor.device = {kDLOpenCL, 0};
  check_mentions(refusal(), {"DLDeviceType 4"});
  for (const DLDeviceType type : {kDLCUDAHost, kDLROCMHost, kDLCUDAManaged}) {
    tensor.device = {type, 0};
    CHECK(sw::from_dlpack<float, 2>(tensor).data() == data);
  }
  CHECK(sw::from_dlpack<float, 2>(tensor, {kDLCUDA, 3}).data() == data);
}

TEST_CASE_FIXTURE(Given, "an export describes the view, and keeps its owner until it is deleted") {
  const auto owner = std::make_shared<int>();
  const auto view = sw::make_view(data, sw::Shape{4, 6}).slice(1, 1, 2, 3).permute({1, 0});
  DLManagedTensor* const managed = sw::to_dlpack<DLManagedTensor>(view, {kDLCUDA, 2}, owner).release();
  const DLTensor& plain = managed->dl_tensor;
  CHECK(plain.data == data + 1);
  CHECK((plain.byte_offset == 0 && plain.device.device_type == kDLCUDA && plain.device.device_id == 2));
  CHECK((plain.dtype.code == kDLFloat && plain.dtype.bits == 32 && plain.dtype.lanes == 1));
  CHECK((plain.ndim == 2 && plain.shape[0] == 2 && plain.shape[1] == 4));
  CHECK((plain.strides[0] == 3 && plain.strides[1] == 6));
  CHECK(&sw::from_dlpack<float, 2>(*managed, {kDLCUDA, 2})(1, 3) == &view(1, 3));
  CHECK(owner.use_count() == 2);
  managed->deleter(managed);
  CHECK(owner.use_count() == 1);

  CHECK(sw::to_dlpack(view.slice(0, 0, 0), {kDLCPU, 0}, owner)->dl_tensor.data == nullptr);
  CHECK(owner.use_count() == 1);
  CHECK(sw::to_dlpack(sw::make_view(data, sw::Shape<>{}))->dl_tensor.ndim == 0);

  DLManagedTensor without_deleter{tensor, nullptr, nullptr};
  CHECK(sw::from_dlpack<float, 2>(*sw::DLPackPtr<DLManagedTensor>(&without_deleter)).data() == data);
}

TEST_CASE("an exported tensor outlives its mesh") {
  sw::DLPackPtr<> managed;
  const int* address = nullptr;
  {
    const auto mesh = sw::threads::Group(sw::Mesh{2}).join(1);
    auto x = sw::make_tensor<int, sw::Sharding<sw::Shard<0>>>(mesh, sw::Shape{5});
    address = &(x.local()(1) = 42);
    managed = sw::to_dlpack(std::move(x));
  }
  const auto view = sw::from_dlpack<int, 1>(*managed);
  CHECK(view.size() == 2);
  CHECK(&view(1) == address);
  CHECK(view(1) == 42);
}

#if defined(DLPACK_MAJOR_VERSION)
static_assert(is_called<bool>(kDLBool, 8));
#if DLPACK_MAJOR_VERSION > 1 || DLPACK_MINOR_VERSION >= 1
static_assert(sw::detail::dlpack::e4m3fn_code == kDLFloat8_e4m3fn &&
              sw::detail::dlpack::e5m2_code == kDLFloat8_e5m2);
#endif

TEST_CASE_FIXTURE(Given, "the versioned form carries constness and its version") {
  const auto view = sw::make_view(data, sw::Shape{6});
  CHECK(sw::to_dlpack(view)->flags == 0);
  const auto managed = sw::to_dlpack(sw::View<const float, 1>(view));
  CHECK(managed->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  CHECK((managed->version.major == DLPACK_MAJOR_VERSION && managed->version.minor == DLPACK_MINOR_VERSION));
  check_mentions(error_of<sw::UsageError>([&] { sw::from_dlpack<float, 1>(*managed); }),
                 {"read-only", "const"});

  managed->version.minor = 99;
  managed->flags = DLPACK_FLAG_BITMASK_IS_COPIED;
  CHECK(sw::from_dlpack<float, 1>(*managed).data() == data);
  managed->version.major = 77;
  check_mentions(error_of<sw::UsageError>([&] { sw::from_dlpack<const float, 1>(*managed); }),
                 {"DLPack 77.99"});
}
#endif

}  // namespace
