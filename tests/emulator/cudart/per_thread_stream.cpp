// SPDX-License-Identifier: MIT
// The entry points of code built with `--default-stream per-thread`, where a null stream is the thread's own.
#include "cudart/call.hpp"
#include "cudart/copies.hpp"

using namespace shardwright::emulator;

namespace {

cudaStream_t own(cudaStream_t stream) { return stream == nullptr ? cudaStreamPerThread : stream; }

}  // namespace

extern "C" {

cudaError_t cudaMemcpy_ptds(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  return runtime_call([&] { copy_synchronously(target, source, size, kind, cudaStreamPerThread); });
}

cudaError_t cudaMemset_ptds(void* target, int value, size_t size) {
  return fill_synchronously(target, value, size, cudaStreamPerThread);
}

cudaError_t cudaLaunchKernelExC_ptsz(const cudaLaunchConfig_t* configuration, const void* function,
                                     void** arguments) {
  if (configuration == nullptr) return cudaLaunchKernelExC(configuration, function, arguments);
  cudaLaunchConfig_t redirected = *configuration;
  redirected.stream = own(redirected.stream);
  return cudaLaunchKernelExC(&redirected, function, arguments);
}

// NOLINTNEXTLINE(bugprone-reserved-identifier): nvcc chooses the name.
cudaError_t __cudaLaunchKernel_ptsz(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                                    size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, own(stream));
}

cudaError_t cudaMemcpyAsync_ptsz(void* target, const void* source, size_t size, cudaMemcpyKind kind,
                                 cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, kind, own(stream));
}

cudaError_t cudaMemsetAsync_ptsz(void* target, int value, size_t size, cudaStream_t stream) {
  return cudaMemsetAsync(target, value, size, own(stream));
}

cudaError_t cudaLaunchKernel_ptsz(const void* function, dim3 grid, dim3 block, void** arguments,
                                  size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared_bytes, own(stream));
}

cudaError_t cudaLaunchHostFunc_ptsz(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return cudaLaunchHostFunc(own(stream), function, argument);
}

cudaError_t cudaStreamQuery_ptsz(cudaStream_t stream) { return cudaStreamQuery(own(stream)); }

cudaError_t cudaStreamSynchronize_ptsz(cudaStream_t stream) { return cudaStreamSynchronize(own(stream)); }

cudaError_t cudaStreamGetFlags_ptsz(cudaStream_t stream, unsigned* flags) {
  return cudaStreamGetFlags(own(stream), flags);
}

cudaError_t cudaStreamGetDevice_ptsz(cudaStream_t stream, int* device) {
  return cudaStreamGetDevice(own(stream), device);
}

cudaError_t cudaStreamWaitEvent_ptsz(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return cudaStreamWaitEvent(own(stream), event, flags);
}

cudaError_t cudaEventRecord_ptsz(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecord(event, own(stream));
}

cudaError_t cudaStreamBeginCapture_ptsz(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return cudaStreamBeginCapture(own(stream), mode);
}

cudaError_t cudaStreamEndCapture_ptsz(cudaStream_t stream, cudaGraph_t* graph) {
  return cudaStreamEndCapture(own(stream), graph);
}

cudaError_t cudaStreamIsCapturing_ptsz(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(own(stream), status);
}

cudaError_t cudaGraphLaunch_ptsz(cudaGraphExec_t executable, cudaStream_t stream) {
  return cudaGraphLaunch(executable, own(stream));
}

}  // extern "C"
