# Each program is compiled once, and linked with the emulator and with the real libraries.
harness = '-DSHARDWRIGHT_HARNESS="support/harness_nccl.cuh"'
includes = include_directories('../..', '../../../include')

sources = {
  'together': [files('together.cu'), []],
  'gpu': [files('gpu_test.cu'), []],
  'emulated': [files('emulated_test.cu'), []],
  'failure': [files('failure_test.cu'), []],
  'profile': [files('profile_test.cu'), []],
  'conformance': [files('../cuda/suite.cu'), '-DSHARDWRIGHT_SUITE="conformance/main.cpp"'],
  'example': [files('../../../examples/gpu_program.cu'), []],
  'bench': [files('../../../bench/gpu_bench.cu'), []],
}
suites = ['kernels', 'token_drop']
foreach suite : suites
  sources += {suite: [files('../cuda/suite.cu'), '-DSHARDWRIGHT_SUITE="suite/@0@_test.cpp"'.format(suite)]}
endforeach

# The second run takes the other side of every choice.
runs = {
  '': {'SHARDWRIGHT_EMULATOR_ORDER': 'ascending'},
  '_reversed': {'SHARDWRIGHT_EMULATOR_ORDER': 'descending', 'SHARDWRIGHT_EMULATOR_CONNECT': 'lazy', 'SHARDWRIGHT_TEST_NCCL': 'nonblocking', 'SHARDWRIGHT_TEST_THINNING': '4'},
  '_ordered': {'SHARDWRIGHT_EMULATOR_ORDER': 'descending', 'SHARDWRIGHT_TEST_NCCL': 'ordered', 'SHARDWRIGHT_TEST_THINNING': '4'},
}

foreach name, source : sources
  target = name == 'profile' ? ['-gencode', 'arch=compute_90,code=compute_90', '--no-compress'] : emulator_cuda_args
  compiled = static_library(
    'nccl_' + name + '_objects',
    source[0],
    cuda_args: [target, harness, source[1]],
    include_directories: includes,
    # Optimising the host's half of these programs would double the build's time. nvcc optimises kernels regardless.
    override_options: ['warning_level=1', 'optimization=plain'],
  )
  objects = [compiled.extract_all_objects(recursive: false)]
  if name not in ['conformance', 'example', 'bench']
    objects += main_library.extract_all_objects(recursive: false)
  endif
  program_name = name == 'conformance' ? 'conformance_nccl' : 'nccl_' + name
  emulated = executable(program_name, objects: objects, dependencies: emulator_dep, link_language: 'cuda')

  arguments = name == 'bench' ? ['--rehearse'] : []
  if name == 'conformance'
    test(program_name, python, args: [files('../../conformance/conformance_test.py'), emulated], suite: 'nccl', kwargs: side_by_side)
    arguments = files('../../data/torch_faults.jsonl')
  else
    foreach run, environment : runs
      if run == '' or name == 'together' or (run == '_reversed' and name in suites + ['gpu', 'failure'])
        only = run == '_ordered' ? ['--source-file=*sweep_test*,*reduction_test*,*running_test*'] : []
        turn = name in ['failure', 'emulated'] ? alone : side_by_side
        test(program_name + run, emulated, args: arguments + only, env: environment, suite: 'nccl', kwargs: turn)
      endif
    endforeach
  endif

  if name not in ['emulated', 'profile']
    real = executable('real_' + name, objects: objects, dependencies: nccl_dep, link_language: 'cuda')
    test('real_' + name, real, args: arguments, suite: 'gpu', kwargs: alone)
  endif
endforeach

# The emulator's NCCL does not span processes, so this has one rank.
foreach library, mpi_dep : mpis
  program = executable(
    'nccl_example_mpi',
    '../../../examples/gpu_program.cu',
    cuda_args: [emulator_cuda_args, '-DWITH_MPI', '-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX'],
    include_directories: includes,
    dependencies: [emulator_dep, mpi_dep],
    override_options: ['warning_level=1', 'optimization=plain'],
  )
  test('nccl_example_mpi', mpirun, args: [library, 'one', '1', program], suite: 'nccl', timeout: 300, is_parallel: false)
  break
endforeach

test('machine_code', python, args: [files('machine_code_test.py'), nvcc.cmd_array()], suite: 'nccl', timeout: 900, priority: -1)
