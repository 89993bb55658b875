# Each program is compiled once. It is linked with the emulator, and if it can run on a GPU, with CUDA's runtime alone.
sources = {
  'together': [files('together.cu'), []],
  'emulated': [files('emulated.cu'), '-lineinfo'],
  'conformance': [files('../cuda/suite.cu'), '-DSHARDWRIGHT_SUITE="conformance/main.cpp"'],
  'example': [files('../../../examples/peer_program.cu'), []],
}
varied = {'SHARDWRIGHT_TEST_PEER': 'varied'}
checked = varied + {'SHARDWRIGHT_EMULATOR_RACES': 'detect', 'SHARDWRIGHT_TEST_THINNING': '8'}

foreach name, source : sources
  compiled = static_library(
    'peer_' + name + '_objects',
    source[0],
    cuda_args: [emulator_cuda_args, '-DSHARDWRIGHT_HARNESS="support/harness_peer.cuh"', source[1]],
    include_directories: includes,
    override_options: ['warning_level=1', 'optimization=plain'],
  )
  objects = [compiled.extract_all_objects(recursive: false)]
  if name in ['together', 'emulated']
    objects += main_library.extract_all_objects(recursive: false)
  endif
  program_name = name == 'conformance' ? 'conformance_peer' : 'peer_' + name
  emulated = executable(program_name, objects: objects, dependencies: emulator_dep, link_language: 'cuda')

  arguments = []
  if name == 'conformance'
    test(program_name, python, args: [files('../../conformance/conformance_test.py'), emulated], env: varied, suite: 'peer', timeout: 1200, priority: -1)
    arguments = files('../../data/torch_faults.jsonl')
  else
    turn = name == 'emulated' ? alone : side_by_side
    test(program_name, emulated, env: name == 'together' ? varied : {}, suite: 'peer', kwargs: turn)
  endif
  if name == 'together'
    # Tokens that are written through a repeated index do race. That call is an error, and its output unspecified.
    test('peer_races', emulated, args: '--test-case-exclude=a repeated index can be gathered*', env: checked, suite: 'peer', kwargs: side_by_side)
  endif

  if name != 'emulated'
    real = executable('real_peer_' + name, objects: objects, link_language: 'cuda')
    test('real_peer_' + name, real, args: arguments, suite: 'gpu', kwargs: alone)
  endif
endforeach
