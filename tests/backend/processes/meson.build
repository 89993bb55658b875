# The processes back end with threads for ranks, and no MPI, so that the sanitizers can watch it. See one_mapping.hpp.
program = executable(
  'own_processes',
  'processes_test.cpp',
  link_args: '-Wl,--wrap=mmap,--wrap=mmap64,--wrap=munmap',
  dependencies: main_dep,
  override_options: unoptimised,
)
test('own_processes', program, suite: ['processes', 'concurrent'], timeout: 600, is_parallel: false)

# sw::processes, with real processes.
in_turn = {'timeout': 600, 'is_parallel': false}
program = executable('own_local', 'local_test.cpp', link_args: '-Wl,--wrap=recv', dependencies: main_dep, override_options: unoptimised)
test('own_local', program, suite: 'processes', kwargs: in_turn)

in_turn += {'suite': ['processes', 'once']}
settings = {'cpp_args': '-DSHARDWRIGHT_HARNESS="support/harness_processes.hpp"', 'override_options': unoptimised}
typed = executable('suites_processes', 'killed_test.cpp', dependencies: main_dep, kwargs: settings)
foreach memory : ['mixed', 'off']
  thinned = {'SHARDWRIGHT_TEST_PROCESSES': '12', 'SHARDWRIGHT_TEST_MEMORY': memory, 'SHARDWRIGHT_TEST_THINNING': '20'}
  test('processes_@0@_suites'.format(memory), typed, args: ['--minimal', '--no-colors'], env: thinned, kwargs: in_turn)
endforeach
runner = executable('conformance_processes', 'conformance.cpp', dependencies: [support_dep, json_dep], kwargs: settings)
cases = files('../../data/redistribute.jsonl', '../../data/torch_faults.jsonl', '../../data/moe.jsonl', '../../data/ltd.jsonl')
test('processes_conformance', runner, args: cases, kwargs: in_turn)
test('processes_demo', python, args: [files('../../apps/demo_test.py'), processes_demo], kwargs: in_turn)
