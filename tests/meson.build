doctest_dep = dependency('doctest', include_type: 'system')
support_dep = declare_dependency(dependencies: [own_dep, doctest_dep], include_directories: '.')
main_dep = declare_dependency(
  dependencies: support_dep,
  link_whole: static_library('test_main', 'support/main.cpp', dependencies: support_dep),
)

suites = ['typed', 'sweep', 'cuts', 'reduction', 'running', 'backward', 'collectives', 'errors']
foreach backend : ['threads', 'staged']
  harness = '-DSHARDWRIGHT_HARNESS="support/harness_@0@.hpp"'.format(backend)
  foreach suite : suites
    name = backend + '_' + suite
    program = executable(name, 'suite' / suite + '_test.cpp', cpp_args: harness, dependencies: main_dep)
    test(name, program, suite: backend, timeout: 600)
  endforeach
endforeach
