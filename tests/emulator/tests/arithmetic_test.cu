// SPDX-License-Identifier: MIT
// Each function runs on the device and on the host, where the processor or NVIDIA's headers give the answer.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <random>
#include <type_traits>

#include "support.hpp"

namespace {

using Bits = unsigned long long;
constexpr int most_results = 64;

/// Collects results as bits, with all NaNs alike.
struct Results {
  template <class T>
  __host__ __device__ void add(T value) {
    Bits bits = 0;
    memcpy(&bits, &value, sizeof value);
    if constexpr (!std::is_integral_v<T>) {
      if (value != value) bits = ~Bits{0};
    }
    *next++ = bits;
  }
  template <class... T>
  __host__ __device__ void operator()(T... values) {
    (add(values), ...);
  }
  Bits* next;
};

template <class Function, class T>
__global__ void apply(const T* inputs, unsigned count, Bits* results) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  Function{}(inputs[3 * index], inputs[3 * index + 1], inputs[3 * index + 2],
             Results{results + index * most_results});
}

template <class T>
T from_bits(Bits bits) {
  T value;
  std::memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

/// Triples: all pairs of edge values, then random bits, then random values of like magnitude.
template <class T>
std::vector<T> make_inputs() {
  std::vector<T> edges;
  constexpr Bits top = Bits{1} << (8 * sizeof(T) - 1);
  for (const Bits bits : {Bits{0}, Bits{1}, Bits{3}, top - 1, top, top + 1, ~Bits{0}})
    edges.push_back(from_bits<T>(bits));
  if constexpr (!std::is_integral_v<T>) {
    for (const double value :
         {0.5, 1.0, 1.5, 2.5, 1 + 0x1p-11, 1 + 0x1p-8, 1 + 0x1p-11 + 0x1p-40, 0x1p-25, 448.0, 65504.0,
          65520.0, 0x1p31, 0x1p32, 0x1p63, 0x1p64, 0x1.fffffep127, HUGE_VAL}) {
      edges.insert(edges.end(), {T(value), T(-value)});
    }
  }
  std::mt19937_64 random(1);
  std::vector<T> inputs;
  for (const T first : edges) {
    for (const T second : edges) inputs.insert(inputs.end(), {first, second, edges[random() % edges.size()]});
  }
  for (int index = 0; index < 3000; ++index) inputs.push_back(from_bits<T>(random()));
  for (int index = 0; index < 3000; ++index) {
    if constexpr (std::is_integral_v<T>) {
      inputs.push_back(from_bits<T>(random() >> random() % 64));
    } else {
      inputs.push_back(T(std::uniform_real_distribution<double>(-300, 300)(random)));
    }
  }
  return inputs;
}

template <class Function, class T>
void check_against_host() {
  const std::vector<T> inputs = make_inputs<T>();
  const auto count = static_cast<unsigned>(inputs.size() / 3);
  std::vector<Bits> expected(std::size_t{count} * most_results);
  const DeviceArray<T> device_inputs(inputs);
  const DeviceArray<Bits> device_results(expected);
  apply<Function><<<count / 128 + 1, 128>>>(device_inputs.data(), count, device_results.data());
  const std::vector<Bits> actual = device_results.read();
  for (std::size_t index = 0; index < count; ++index) {
    Function{}(inputs[3 * index], inputs[3 * index + 1], inputs[3 * index + 2],
               Results{&expected[index * most_results]});
  }
  const auto wrong = static_cast<std::size_t>(
      std::mismatch(actual.begin(), actual.end(), expected.begin()).first - actual.begin());
  if (wrong != actual.size()) {
    const T* triple = &inputs[wrong / most_results * 3];
    MESSAGE("result ", wrong % most_results, " of ", static_cast<double>(triple[0]), ", ",
            static_cast<double>(triple[1]), " is ", actual[wrong], ", not ", expected[wrong]);
  }
  CHECK(wrong == actual.size());
}

#ifdef __CUDA_ARCH__
#define EITHER(on_device, on_host) (on_device)
#else
#define EITHER(on_device, on_host) (on_host)

/// Evaluates `function` on the host under a rounding mode.
template <class Function, class... T>
auto rounded(int mode, Function function, T... arguments) {
  // Volatile, to hold the arithmetic between the two changes of mode.
  const auto reload = [](auto value) {
    const volatile auto held = value;
    return held;
  };
  std::fesetround(mode);
  const auto result = reload(function(reload(arguments)...));
  std::fesetround(FE_TONEAREST);
  return result;
}

/// As the device converts: saturating, with a fixed result for NaN.
template <class Integer, class Float>
Integer saturated(Float value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value))
    return sizeof(Integer) == 8 || sizeof(Float) == 8 ? Integer(Bits{1} << (8 * sizeof(Integer) - 1)) : 0;
  return static_cast<Integer>(std::clamp<long double>(value, Limits::min(), Limits::max()));
}

unsigned permute(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int place = 0; place < 4; ++place) {
    result |= static_cast<unsigned>((Bits{high} << 32 | low) >> 8 * (selector >> 4 * place & 7) & 0xFF)
              << 8 * place;
  }
  return result;
}
#endif

struct IntegerArithmetic {
  template <class T>
  __host__ __device__ void operator()(T a, T b, T c, Results results) const {
    using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
    const auto x = static_cast<Bits>(a);
    const auto y = static_cast<Bits>(b);
    const T divisor = b == 0 || b == static_cast<T>(-1) ? T{3} : b;
    const unsigned shift = y % (8 * sizeof(T));
    const Wide product = Wide{a} * Wide{b};
    results(T(x + y), T(x - y), T(x * y + c), T(a / divisor), T(a % divisor), T(a / 7), T(a % 10),
            T(x << shift), T(a >> shift), T(~a ^ (b & c)), a < b ? a : b, a > c ? a : c, a <= b, a == c,
            Bits(product), Bits((product + c) >> 64), T(product >> 8 * sizeof(T)),
            static_cast<signed char>(a) + 1, static_cast<float>(a), static_cast<double>(a));
  }
};

struct BitFields {
  __host__ __device__ void operator()(unsigned a, unsigned b, unsigned c, Results results) const {
    const Bits both = Bits{b} << 32 | a;
    const unsigned position = b % 16;
    const unsigned length = 1 + c % 16;
    const unsigned mask = ((1U << length) - 1) << position;
    unsigned field = (a & mask) >> position;
    int signed_field = static_cast<int>(a << (32 - position - length)) >> (32 - length);
    unsigned inserted = (c & ~mask) | (a << position & mask);
    unsigned chosen = (a & b) | (~a & c);
#ifdef __CUDA_ARCH__
    asm("bfe.u32 %0, %1, %2, %3;" : "=r"(field) : "r"(a), "r"(position), "r"(length));
    asm("bfe.s32 %0, %1, %2, %3;" : "=r"(signed_field) : "r"(a), "r"(position), "r"(length));
    asm("bfi.b32 %0, %1, %2, %3, %4;" : "=r"(inserted) : "r"(a), "r"(c), "r"(position), "r"(length));
    asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(chosen) : "r"(a), "r"(b), "r"(c));
#endif
    results(field, signed_field, inserted, chosen, EITHER(__byte_perm(a, b, c), permute(a, b, c)),
            EITHER(__funnelshift_l(a, b, c), unsigned(both << c % 32 >> 32)),
            EITHER(__funnelshift_rc(a, b, c % 64), unsigned(both >> std::min(c % 64, 32U))),
            EITHER(__popcll(both), __builtin_popcountll(both)),
            EITHER(__clz(a), a == 0 ? 32 : __builtin_clz(a)), EITHER(__ffs(a), __builtin_ffs(a)),
            EITHER(__umul24(a, b), (a & 0xFFFFFF) * (b & 0xFFFFFF)),
            EITHER(__usad(a, b, c), c + (a > b ? a - b : b - a)));
  }
};

struct FloatArithmetic {
  template <class T>
  __host__ __device__ void operator()(T a, T b, T c, Results results) const {
    results(a + b, a - c, a * b, a / b, fma(a, b, c), sqrt(a), -a, fabs(a), copysign(a, b), a < b, !(a <= b),
            a == b, a != b, a >= b, floor(a), ceil(a), trunc(a), rint(a), fmod(a, b), static_cast<float>(a),
            static_cast<double>(a), EITHER(static_cast<int>(a), saturated<int>(a)),
            EITHER(static_cast<unsigned>(a), saturated<unsigned>(a)),
            EITHER(static_cast<long long>(a), saturated<long long>(a)),
            EITHER(static_cast<Bits>(a), saturated<Bits>(a)), __half(a), __nv_bfloat16(a),
            __nv_fp8_e4m3(a).__x, __nv_fp8_e5m2(a).__x);
    // The host leaves the order of the two zeros open, and treats a signalling NaN differently.
    const T lower = a != a ? b : b != b ? a : a == b ? (std::signbit(a) ? a : b) : a < b ? a : b;
    const T higher = a != a ? b : b != b ? a : a == b ? (std::signbit(a) ? b : a) : a < b ? b : a;
    results(EITHER(fmin(a, b), lower), EITHER(fmax(a, b), higher));
    static_cast<void>(lower + higher);
  }
};

struct DirectedRounding {
  __host__ __device__ void operator()(float a, float b, float c, Results results) const {
    results(EITHER(__fadd_rd(a, b), rounded(FE_DOWNWARD, std::plus<float>(), a, b)),
            EITHER(__fmul_ru(a, b), rounded(FE_UPWARD, std::multiplies<float>(), a, b)),
            EITHER(__fdiv_rz(a, b), rounded(FE_TOWARDZERO, std::divides<float>(), a, b)),
            EITHER(__fmaf_ru(a, b, c), rounded(FE_UPWARD, fmaf, a, b, c)),
            EITHER(__float2int_rn(a), saturated<int>(std::rint(a))),
            EITHER(__float2uint_ru(a), saturated<unsigned>(std::ceil(a))), __float2half_rz(a),
            __float2half_rd(a), __float2half_ru(a), __float2bfloat16_rz(a), __float2bfloat16_rd(a),
            __float2bfloat16_ru(a), __floats2half2_rn(a, b).x, __floats2bfloat162_rn(a, b).y);
  }
  __host__ __device__ void operator()(double a, double b, double /*c*/, Results results) const {
    results(EITHER(__dadd_ru(a, b), rounded(FE_UPWARD, std::plus<double>(), a, b)),
            EITHER(__dmul_rd(a, b), rounded(FE_DOWNWARD, std::multiplies<double>(), a, b)),
            EITHER(__double2float_rz(a), rounded(FE_TOWARDZERO, [](double x) { return float(x); }, a)));
  }
  __host__ __device__ void operator()(long long a, long long /*b*/, long long /*c*/, Results results) const {
    results(EITHER(__ll2float_rd(a), rounded(
                                         FE_DOWNWARD, [](long long x) { return float(x); }, a)),
            EITHER(__ll2double_ru(a), rounded(
                                          FE_UPWARD, [](long long x) { return double(x); }, a)),
            __ll2half_rn(a), __int2half_rz(static_cast<int>(a)), __ll2bfloat16_rn(a));
  }
};

struct HalfArithmetic {
  template <class T>
  __host__ __device__ void operator()(T a, T b, T c, Results results) const {
    using Two = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const Two product = __hmul2(Two(a, b), Two(c, a));
    results(a + b, a - c, __hmul_rn(a, b), -a, __habs(a), __hmax(a, b), __hmin_nan(a, T(1)), a < b, a == b,
            __hgeu(a, b), __hisnan(a), static_cast<float>(a), static_cast<int>(a), static_cast<short>(a),
            product.x, product.y, __hlt2_mask(Two(a, b), Two(b, c)), __hadd_sat(a, b), __nv_fp8_e4m3(a).__x,
            static_cast<float>(__nv_fp8_e5m2(a)));
  }
};

__global__ void fuse(const __nv_bfloat16* inputs, __nv_bfloat16* result) {
  *result = __hfma(inputs[0], inputs[1], inputs[2]);
}

__global__ void transcend(double* values) {
  values[0] = sin(values[0]);
  values[1] = pow(values[1], 2.5);
  values[2] = expf(static_cast<float>(values[2]));
  values[3] = static_cast<float>(__half(values[3]) / __half(3));
}

}  // namespace

TEST_CASE_TEMPLATE("integer arithmetic matches the host", T, std::int8_t, std::uint8_t, std::int16_t,
                   std::uint16_t, std::int32_t, std::uint32_t, std::int64_t, std::uint64_t) {
  check_against_host<IntegerArithmetic, T>();
}

TEST_CASE("bit fields match the host") { check_against_host<BitFields, unsigned>(); }

TEST_CASE_TEMPLATE("floating-point arithmetic matches the host", T, float, double) {
  check_against_host<FloatArithmetic, T>();
}

TEST_CASE_TEMPLATE("directed rounding matches the host", T, float, double, long long) {
  check_against_host<DirectedRounding, T>();
}

TEST_CASE_TEMPLATE("16-bit floating-point arithmetic matches the host", T, __half, __nv_bfloat16) {
  check_against_host<HalfArithmetic, T>();
}

TEST_CASE("a narrow fused multiply-add rounds once") {
  // 7 * 37 = 259 lies halfway between 258 and 260, so an addend too small for a double to notice decides.
  const DeviceArray<__nv_bfloat16> inputs(std::vector<__nv_bfloat16>{7.0F, 37.0F, -0x1p-100F});
  const DeviceArray<__nv_bfloat16> result(1);
  fuse<<<1, 1>>>(inputs.data(), result.data());
  CHECK(static_cast<float>(result.read()[0]) == 258.0F);
}

TEST_CASE("the device's mathematical library runs") {
  const DeviceArray<double> values(std::vector{1e22, 3.0, 1.5, 6.0});
  transcend<<<1, 1>>>(values.data());
  const std::vector<double> results = values.read();
  CHECK(results[0] == doctest::Approx(std::sin(1e22)).epsilon(1e-14));
  CHECK(results[1] == doctest::Approx(std::pow(3.0, 2.5)).epsilon(1e-14));
  CHECK(results[2] == doctest::Approx(std::exp(1.5)).epsilon(1e-6));
  CHECK(results[3] == 2.0);
}
