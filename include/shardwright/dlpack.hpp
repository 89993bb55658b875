// SPDX-License-Identifier: MIT
// Views and tensors from and to DLPack, without copying. It needs dlpack.h 0.6 or later, and 1.0 for the
// versioned form. A framework's own copy of that header serves if it is included first.
#pragma once

#if !defined(DLPACK_DLPACK_H_)
#include <dlpack/dlpack.h>
#endif

#include <memory>

#include "shardwright/shardwright.hpp"

namespace shardwright {
namespace detail::dlpack {

#if defined(DLPACK_MAJOR_VERSION)
using Newest = DLManagedTensorVersioned;
#else
using Newest = DLManagedTensor;
#endif

template <class Form>
concept Managed = std::same_as<Form, DLManagedTensor> || std::same_as<Form, Newest>;
template <class Form>
concept Versioned = Managed<Form> && !std::same_as<Form, DLManagedTensor>;

// Type codes that older headers have no names for. CUDA's e4m3 has no infinities, so it is DLPack's e4m3fn.
inline constexpr int bool_code = 6;
inline constexpr int e4m3fn_code = 10;
inline constexpr int e5m2_code = 12;

/// It has no lanes if DLPack has no such type. A long double is not an IEEE format everywhere.
template <class T>
constexpr DLDataType type_of() {
  constexpr auto scalar = [](int code, std::size_t most_bytes = 8) {
    return DLDataType{static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * sizeof(T)),
                      sizeof(T) <= most_bytes};
  };
  switch (family_of<T>) {
    case Family::signed_integer: return scalar(kDLInt);
    case Family::unsigned_integer: return scalar(kDLUInt);
    case Family::ieee: return scalar(kDLFloat);
    case Family::bfloat: return scalar(kDLBfloat);
    case Family::e4m3: return scalar(e4m3fn_code);
    case Family::e5m2: return scalar(e5m2_code);
    case Family::complex: return scalar(kDLComplex, 16);
    default: return std::same_as<T, bool> ? scalar(bool_code) : DLDataType{};
  }
}

struct Release {
  template <class Form>
  void operator()(Form* managed) const {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};

}  // namespace detail::dlpack

/// What DLPack calls `T`. Specialise it for a type of your own, such as a vector or another library's float.
template <class T>
inline constexpr DLDataType dlpack_type = detail::dlpack::type_of<T>();

/// Owns a DLManagedTensor or a DLManagedTensorVersioned, and calls its deleter.
template <class Form = detail::dlpack::Newest>
using DLPackPtr = std::unique_ptr<Form, detail::dlpack::Release>;

/// Where this rank of `mesh` keeps its tensors.
template <class Backend, class MeshType>
DLDevice dlpack_device(const DeviceMesh<Backend, MeshType>& mesh) {
  const int device = mesh.backend().cuda_device();
  return device < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, device};
}

namespace detail::dlpack {

inline std::string to_text(const DLDataType& type) {
  const char* const sized[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const char* const float8[] = {"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                                "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
  const std::size_t code = type.code;
  const std::string scalar = code < std::size(sized) ? text({sized[code], type.bits})
                             : code - std::size(sized) < std::size(float8) && type.bits == 8
                                 ? text({"float8_", float8[code - std::size(sized)]})
                                 : text({"type code ", code, " of ", type.bits, " bits"});
  return type.lanes == 1 ? scalar : text({scalar, " in ", type.lanes, " lanes"});
}

inline std::string to_text(const DLDevice& device) {
  if (device.device_type == kDLCPU) return "the CPU";
  if (device.device_type == kDLCUDA) return text({"CUDA device ", device.device_id});
  return text({"device ", device.device_id, " of DLDeviceType ", static_cast<int>(device.device_type)});
}

/// Whether code that runs on `user` can address memory that is on `home`.
inline bool reaches(const DLDevice& user, const DLDevice& home) {
  const DLDeviceType memory = home.device_type;
  if (user.device_type == kDLCPU)
    return memory == kDLCPU || memory == kDLCUDAHost || memory == kDLROCMHost || memory == kDLCUDAManaged;
  return (memory == user.device_type && home.device_id == user.device_id) ||
         (memory == kDLCUDAManaged && user.device_type == kDLCUDA);
}

template <class T>
constexpr DLDataType checked_type() {
  constexpr DLDataType type = dlpack_type<std::remove_const_t<T>>;
  static_assert(type.lanes != 0,
                "DLPack has no name for this element type. Specialise shardwright::dlpack_type for it.");
  static_assert(type.lanes == 0 || std::size_t{type.bits} * type.lanes == 8 * sizeof(T),
                "dlpack_type: its bits times its lanes must be the size of the element type.");
  return type;
}

/// The extents and strides have `dims` entries, even if that is 0.
inline Buffer checked_buffer(const DLTensor& tensor, DLDataType type, int dims, DLDevice device,
                             Index alignment) {
  if (tensor.dtype.code != type.code || tensor.dtype.bits != type.bits || tensor.dtype.lanes != type.lanes)
    fail<UsageError>({"from_dlpack: the tensor holds ", to_text(tensor.dtype), ", but ", to_text(type),
                      " was asked for. Nothing is converted: ask for the type that it has."});
  if (tensor.ndim != dims)
    fail<ShapeError>(
        {"from_dlpack: the tensor has ", tensor.ndim, " dimensions, but ", dims, " were asked for."});
  if (!reaches(device, tensor.device))
    fail<UsageError>({"from_dlpack: the tensor is on ", to_text(tensor.device), ", but is wanted on ",
                      to_text(device), ". Move it there, or pass dlpack_device of a mesh that can use it."});
  if (tensor.ndim > 0 && tensor.shape == nullptr)
    fail<UsageError>({"from_dlpack: the tensor's shape is null."});

  Buffer buffer{nullptr, {tensor.ndim}, {}};
  for (int dim = 0; dim < tensor.ndim; ++dim) buffer.extents[dim] = tensor.shape[dim];
  check_shape(buffer.extents, Index{type.bits} * type.lanes / 8);
  buffer.strides = buffer.extents.dense_strides();  // what null strides mean before DLPack 1.2
  for (int dim = 0; tensor.strides != nullptr && dim < tensor.ndim; ++dim)
    buffer.strides[dim] = tensor.strides[dim];
  if (buffer.extents.product() == 0) return buffer;

  if (tensor.data == nullptr)
    fail<UsageError>({"from_dlpack: the tensor has shape ", buffer.extents, ", but its data is null."});
  buffer.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (address_of(buffer.data) % alignment != 0)
    fail<UsageError>({"from_dlpack: the tensor's data, at byte offset ", tensor.byte_offset,
                      ", is not aligned to ", alignment, " bytes, as its element type must be."});
  return buffer;
}

/// A managed tensor, and all that it points to.
template <class Form, class Owner>
struct Export {
  Form managed;
  Buffer buffer;
  Owner owner;
};

}  // namespace detail::dlpack

/// A view of `tensor`'s elements, for use on `device`. It borrows the elements, but not the description.
/// @throws UsageError if their type is not `T`, or `device` cannot address them.
/// @throws ShapeError if the tensor has not `Dims` dimensions.
template <class T, int Dims>
View<T, Dims> from_dlpack(const DLTensor& tensor, DLDevice device = {kDLCPU, 0}) {
  const detail::Buffer buffer =
      detail::dlpack::checked_buffer(tensor, detail::dlpack::checked_type<T>(), Dims, device, alignof(T));
  std::array<std::int64_t, Dims> strides{};
  int dim = 0;
  for (std::int64_t& stride : strides) stride = buffer.strides[dim++];
  return {reinterpret_cast<T*>(buffer.data), DynShape<Dims>(buffer.extents), strides};
}

/// The same for a managed tensor. It stays the caller's, even if this throws; see DLPackPtr.
/// @throws UsageError also if its major version is another, or it is read-only and `T` is not const.
template <class T, int Dims, detail::dlpack::Managed Form>
View<T, Dims> from_dlpack(const Form& managed, DLDevice device = {kDLCPU, 0}) {
#if defined(DLPACK_MAJOR_VERSION)
  if constexpr (detail::dlpack::Versioned<Form>) {
    if (managed.version.major != DLPACK_MAJOR_VERSION)
      detail::fail<UsageError>({"from_dlpack: the tensor is of DLPack ", managed.version.major, ".",
                                managed.version.minor, ", but this program reads major version ",
                                DLPACK_MAJOR_VERSION, "."});
    if (!std::is_const_v<T> && (managed.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0)
      detail::fail<UsageError>({"from_dlpack: the tensor is read-only. Ask for const elements."});
  }
#endif
  return from_dlpack<T, Dims>(managed.dl_tensor, device);
}

/// Describes `view`, whose elements are on `device`; const ones are marked read-only. `owner` lives until the
/// deleter is called. `release()` hands the result to a consumer, and its `dl_tensor` is the plain form.
template <detail::dlpack::Managed Form = detail::dlpack::Newest, class T, int Dims,
          class Owner = std::nullptr_t>
DLPackPtr<Form> to_dlpack(View<T, Dims> view, DLDevice device = {kDLCPU, 0}, Owner owner = nullptr) {
  static_assert(!std::is_const_v<T> || detail::dlpack::Versioned<Form>,
                "to_dlpack: a DLManagedTensor cannot be marked read-only. Export const elements as a "
                "DLManagedTensorVersioned, which needs DLPack 1.0.");
  using Export = detail::dlpack::Export<Form, Owner>;
  auto* const all = new Export{{}, detail::buffer_of(view), std::move(owner)};
  Form& managed = all->managed;
  detail::Buffer& kept = all->buffer;
  constexpr DLDataType type = detail::dlpack::checked_type<T>();
  managed.dl_tensor = {
      view.size() == 0 ? nullptr : kept.data, device, Dims, type, kept.extents.at, kept.strides.at, 0};
  managed.manager_ctx = all;
  managed.deleter = [](Form* self) { delete static_cast<Export*>(self->manager_ctx); };
#if defined(DLPACK_MAJOR_VERSION)
  if constexpr (detail::dlpack::Versioned<Form>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = std::is_const_v<T> ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  }
#endif
  return DLPackPtr<Form>(&managed);
}

/// Gives away this rank's part of `tensor`. The deleter destroys the tensor, which is a use of the mesh.
template <detail::dlpack::Managed Form = detail::dlpack::Newest, class T, class S, class ShapeType,
          class Device>
DLPackPtr<Form> to_dlpack(Tensor<T, S, ShapeType, Device>&& tensor) {
  const View<T, ShapeType::dims> local = tensor.local();
  const DLDevice device = dlpack_device(tensor.mesh());
  return to_dlpack<Form>(local, device, std::move(tensor));
}

}  // namespace shardwright
