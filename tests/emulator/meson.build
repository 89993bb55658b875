# SPDX-License-Identifier: MIT

# nvcc may be reached through a link or a wrapper, so it is asked where its headers are.
emulator_nvcc_plan = run_command(
  meson.get_compiler('cuda').cmd_array()[-1], '--dryrun', '-E', '-x', 'cu', '/dev/null',
  check: true,
).stderr()
emulator_toolkit_include = emulator_nvcc_plan.split('#$ INCLUDES="-I')[1].split('"')[0]

emulator_library = shared_library(
  'shardwright_emulator',
  files(
    'core/capture.cpp',
    'core/failure.cpp',
    'core/memory.cpp',
    'core/operation.cpp',
    'core/state.cpp',
    'core/stream.cpp',
    'cudart/allocations.cpp',
    'cudart/copies.cpp',
    'cudart/devices.cpp',
    'cudart/errors.cpp',
    'cudart/events.cpp',
    'cudart/graphs.cpp',
    'cudart/launches.cpp',
    'cudart/peers.cpp',
    'cudart/per_thread_stream.cpp',
    'cudart/registry.cpp',
    'cudart/streams.cpp',
    'nccl/call.cpp',
    'nccl/clique.cpp',
    'nccl/collectives.cpp',
    'nccl/communication.cpp',
    'nccl/communicator.cpp',
    'nccl/creation.cpp',
    'nccl/group.cpp',
    'nccl/request.cpp',
    'ptx/bit_instructions.cpp',
    'ptx/block.cpp',
    'ptx/comparison_instructions.cpp',
    'ptx/control_instructions.cpp',
    'ptx/conversion_instructions.cpp',
    'ptx/fat_binary.cpp',
    'ptx/float_format.cpp',
    'ptx/float_instructions.cpp',
    'ptx/integer_instructions.cpp',
    'ptx/launch.cpp',
    'ptx/lexer.cpp',
    'ptx/memory_instructions.cpp',
    'ptx/module.cpp',
    'ptx/mutation.cpp',
    'ptx/parser.cpp',
    'ptx/profiler.cpp',
    'ptx/residency.cpp',
    'ptx/statement.cpp',
    'ptx/symbols.cpp',
    'ptx/synchronization_instructions.cpp',
    'races/block_order.cpp',
    'races/clock.cpp',
    'races/shadow.cpp',
  ),
  cpp_args: [
    '-isystem', emulator_toolkit_include,
    '-DSHARDWRIGHT_EMULATOR_BUILD',
    # Results must be those of the PTX, to the bit.
    '-ffp-contract=off',
    '-fno-fast-math',
    '-fno-semantic-interposition',
  ],
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  link_depends: 'exports.map',
  dependencies: dependency('threads'),
  # The interpreter sets the pace of every suite, whatever the build type.
  override_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'cpp_debugstl=false'],
)

# For programs that nvcc links, which are those with a .cu source.
emulator_dep = declare_dependency(
  link_with: emulator_library,
  include_directories: include_directories('.'),
  link_args: ['-cudart', 'none'],
  dependencies: dependency('threads'),
)

# For programs that the C++ compiler links. It also brings the toolkit's headers.
emulator_host_dep = declare_dependency(
  link_with: emulator_library,
  include_directories: include_directories('.'),
  compile_args: ['-isystem', emulator_toolkit_include],
  dependencies: dependency('threads'),
)

# The device code that the emulator reads. Further -gencode options do no harm.
emulator_cuda_args = ['-gencode', 'arch=compute_80,code=compute_80', '--no-compress']

# The emulator computes on one core, so two tests can run side by side. Tests of deadlines run alone.
side_by_side = {'timeout': 1200, 'priority': -2}
alone = {'timeout': 1200, 'is_parallel': false}

subdir('tests')
