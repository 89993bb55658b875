# The processes back end with threads for ranks, and no MPI, so that the sanitizers can watch it. See one_mapping.hpp.
program = executable(
  'own_processes',
  'processes_test.cpp',
  link_args: '-Wl,--wrap=mmap,--wrap=mmap64,--wrap=munmap',
  dependencies: main_dep,
  override_options: unoptimised,
)
test('own_processes', program, suite: ['processes', 'concurrent'], timeout: 600, is_parallel: false)
