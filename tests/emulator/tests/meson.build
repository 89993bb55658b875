# SPDX-License-Identifier: MIT

# Meson passes -G to nvcc at optimisation level 0.
emulator_test_options = ['debug=false', 'optimization=1']

emulator_per_thread_test = static_library(
  'emulator_per_thread_test',
  'per_thread_stream_test.cu',
  # With machine code as well, which the emulator has to pass over.
  cuda_args: ['-gencode', 'arch=compute_90,code=sm_90', '--default-stream=per-thread'] + emulator_cuda_args,
  dependencies: doctest_dep,
  override_options: emulator_test_options,
)

emulator_test = executable(
  'emulator_test',
  'main.cpp',
  'memory_test.cpp',
  'stream_test.cpp',
  'nccl_test.cpp',
  'kernel_test.cu',
  'arithmetic_test.cu',
  'cub_test.cu',
  'profile_test.cu',
  'concurrency_test.cu',
  'races_test.cu',
  objects: emulator_per_thread_test.extract_all_objects(recursive: false),
  cpp_args: ['-isystem', emulator_toolkit_include],
  cuda_args: emulator_cuda_args,
  dependencies: [emulator_dep, doctest_dep],
  override_options: emulator_test_options,
)

foreach order : ['ascending', 'descending']
  test('emulator_' + order, emulator_test, env: {'SHARDWRIGHT_EMULATOR_ORDER': order}, suite: 'emulator', timeout: 300)
endforeach

test(
  'emulator_absent',
  executable('emulator_absent', 'absent.cpp', include_directories: include_directories('..')),
  suite: 'emulator',
)
