// SPDX-License-Identifier: MIT
#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "cudart/call.hpp"

namespace shardwright::emulator {
namespace {

struct ErrorText {
  cudaError_t code;
  const char* name;
  const char* description;
};

// Those that the emulator returns.
#define SHARDWRIGHT_ERROR(code, description) \
  ErrorText { code, #code, description }
constexpr std::array error_texts{
    SHARDWRIGHT_ERROR(cudaSuccess, "no error"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidValue, "invalid argument"),
    SHARDWRIGHT_ERROR(cudaErrorMemoryAllocation, "out of memory"),
    SHARDWRIGHT_ERROR(cudaErrorInitializationError, "the runtime could not start"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidConfiguration, "the grid or the block has an impossible shape"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidPitchValue, "the pitch is below the width"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidSymbol, "no such device variable"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidMemcpyDirection, "no such direction of copy"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidDeviceFunction, "no such kernel"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidDevice, "no such device"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidKernelImage, "the device code is unreadable"),
    SHARDWRIGHT_ERROR(cudaErrorNoKernelImageForDevice, "the program holds no usable device code"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidPtx, "the PTX is not understood"),
    SHARDWRIGHT_ERROR(cudaErrorInvalidResourceHandle, "the handle cannot be used here"),
    SHARDWRIGHT_ERROR(cudaErrorIllegalState, "the object is in the wrong state for this call"),
    SHARDWRIGHT_ERROR(cudaErrorNotReady, "the work has not finished"),
    SHARDWRIGHT_ERROR(cudaErrorIllegalAddress, "illegal memory access"),
    SHARDWRIGHT_ERROR(cudaErrorLaunchOutOfResources, "the launch needs more resources than there are"),
    SHARDWRIGHT_ERROR(cudaErrorLaunchTimeout, "the work can never finish"),
    SHARDWRIGHT_ERROR(cudaErrorPeerAccessAlreadyEnabled, "access to that peer is enabled already"),
    SHARDWRIGHT_ERROR(cudaErrorPeerAccessNotEnabled, "access to that peer is not enabled"),
    SHARDWRIGHT_ERROR(cudaErrorAssert, "a device assertion failed"),
    SHARDWRIGHT_ERROR(cudaErrorMisalignedAddress, "misaligned address"),
    SHARDWRIGHT_ERROR(cudaErrorLaunchFailure, "work on the device failed"),
    SHARDWRIGHT_ERROR(cudaErrorNotPermitted, "the call is not permitted here"),
    SHARDWRIGHT_ERROR(cudaErrorNotSupported, "the emulator does not support this"),
    SHARDWRIGHT_ERROR(cudaErrorStreamCaptureUnsupported, "the call is not permitted during capture"),
    SHARDWRIGHT_ERROR(cudaErrorStreamCaptureInvalidated, "an earlier error spoiled the capture"),
    SHARDWRIGHT_ERROR(cudaErrorStreamCaptureMerge, "the call would merge two captures"),
    SHARDWRIGHT_ERROR(cudaErrorStreamCaptureUnmatched, "the capture began on another stream"),
    SHARDWRIGHT_ERROR(cudaErrorStreamCaptureUnjoined, "a forked stream has not rejoined the capture"),
    SHARDWRIGHT_ERROR(cudaErrorStreamCaptureIsolation,
                      "captured work cannot wait for work outside its capture"),
    SHARDWRIGHT_ERROR(cudaErrorStreamCaptureImplicit, "the legacy stream would wait for a capturing stream"),
    SHARDWRIGHT_ERROR(cudaErrorCapturedEvent, "the event was last recorded in a capture"),
    SHARDWRIGHT_ERROR(cudaErrorStreamCaptureWrongThread, "the capture began on another thread"),
};
#undef SHARDWRIGHT_ERROR

ErrorText text_of(cudaError_t code) {
  const auto* found = std::ranges::find(error_texts, code, &ErrorText::code);
  return found != error_texts.end() ? *found
                                    : ErrorText{code, "unrecognized error code", "unrecognized error code"};
}

}  // namespace

cudaError_t report_current_exception() {
  cudaError_t& code = this_thread().last_error;
  try {
    throw;
  } catch (const Refusal& refusal) {
    code = refusal.code;
  } catch (const Failure& failure) {
    record(failure);
    code = failure.code;
  } catch (const std::bad_alloc&) {
    code = cudaErrorMemoryAllocation;
  }
  return code;
}

}  // namespace shardwright::emulator

using namespace shardwright::emulator;

cudaError_t cudaPeekAtLastError() {
  const std::lock_guard lock(state().mutex);
  return state().sticky_error != cudaSuccess ? state().sticky_error : this_thread().last_error;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  this_thread().last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).description; }
