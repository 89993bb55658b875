harness = '-DSHARDWRIGHT_HARNESS="support/harness_mpi.hpp"'
script = files('programs_test.py')
in_turn = {'suite': 'mpi', 'timeout': 600, 'is_parallel': false}
settings = {'cpp_args': harness, 'override_options': unoptimised}  # optimising would take longer than it saves

# The hosts, and where tensors are; see support/harness_on_processes.hpp. Within a host MPI carries no data, so the two MPIs share
# out the ways through shared memory.
modes = {
  'openmpi': {'shared': ['one', 'shared'], 'off': ['one', 'off'], 'hosts': ['two', 'mixed']},
  'mpich': {'shared': ['one', 'mixed'], 'off': ['one', 'off'], 'hosts': ['two', 'shared']},
}

foreach library, mpi_dep : mpis
  runner = executable('conformance_' + library, '../processes/conformance.cpp', dependencies: [support_dep, json_dep, mpi_dep], kwargs: settings)
  own = executable('own_' + library, 'mpi_test.cpp', dependencies: [main_dep, mpi_dep])

  foreach mode, setting : modes[library]
    name = '@0@_@1@_'.format(library, mode)
    launch = [library, setting[0]]
    memory = {'SHARDWRIGHT_TEST_MEMORY': setting[1], 'SHARDWRIGHT_TEST_EAGER': library == 'mpich' ? '1' : '0'}
    thinned = memory + {'SHARDWRIGHT_TEST_THINNING': '20'}
    test(name + 'conformance', python, args: [script, 'Conformance', launch, runner], env: memory, kwargs: in_turn)
    test(name + 'death', python, args: [script, 'Death', launch, own], env: memory, kwargs: in_turn)

    # Each mode has the whole soak and the large moves on one MPI.
    whole = (library == 'mpich') == (mode == 'off')
    arguments = [launch, '4', own, '--minimal', '--no-colors', '--test-suite-exclude=death' + (whole ? '' : ',large')]
    test(name + 'own', mpirun, args: arguments, env: whole ? memory : thinned, kwargs: in_turn)
  endforeach
endforeach

# What does not depend on the MPI is tried with one.
foreach library, mpi_dep : mpis
  typed = executable('suites_' + library, '../processes/suites.cpp', dependencies: [main_dep, mpi_dep], kwargs: settings)
  foreach setting : [['one', 'shared'], ['one', 'mixed'], ['one', 'mixed', 'eager'], ['one', 'off'], ['two', 'shared'], ['two', 'mixed']]
    arguments = [library, setting[0], '12', typed, '--minimal', '--no-colors']
    thinned = {'SHARDWRIGHT_TEST_MEMORY': setting[1], 'SHARDWRIGHT_TEST_THINNING': '20'}
    thinned += {'SHARDWRIGHT_TEST_EAGER': 'eager' in setting or 'two' in setting ? '1' : '0'}
    test('_'.join([library, setting, 'suites']), mpirun, args: arguments, env: thinned, kwargs: in_turn)
  endforeach
  test(library + '_demo', python, args: [script, 'Demo', library, 'one', mpi_demos[library]], kwargs: in_turn)
  arguments = [files('../../compile/compile_test.py'), 'MpiHeaders', meson.get_compiler('cpp').cmd_array()]
  test('compile_MpiHeaders', python, args: arguments, env: {'SHARDWRIGHT_MPI_PACKAGE': mpi_dep.name()}, suite: 'mpi', timeout: 900)
  break
endforeach
