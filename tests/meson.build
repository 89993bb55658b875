doctest_dep = dependency('doctest', include_type: 'system')
support_dep = declare_dependency(dependencies: [own_dep, doctest_dep], include_directories: '.')
main_library = static_library('test_main', 'support/main.cpp', dependencies: support_dep)
main_dep = declare_dependency(dependencies: support_dep, link_whole: main_library)
python = find_program('python3')
with_torch = find_program('support/with_torch')

foreach name : ['core', 'plan', 'parse']
  program = executable('unit_' + name, 'unit' / name + '_test.cpp', dependencies: main_dep)
  test('unit_' + name, program, suite: ['unit', 'quick'], timeout: 600)
endforeach
program = executable(
  'unit_traffic',
  'unit/traffic_test.cpp',
  cpp_args: '-DSHARDWRIGHT_DATA="@0@"'.format(meson.current_source_dir() / 'data'),
  dependencies: [main_dep, json_dep],
)
test('unit_traffic', program, suite: ['unit', 'once'], timeout: 600, verbose: true)

# Programs with many ranks run one at a time: a busy neighbour takes a whole time slice at each of their yields.
foreach name : ['threads', 'eager', 'counted', 'reshard_cost']
  program = executable('own_' + name, 'backend/threads' / name + '_test.cpp', dependencies: main_dep)
  test('own_' + name, program, suite: ['threads', 'concurrent'], timeout: 600, is_parallel: false)
endforeach

program = executable('own_moe_host', 'backend/threads/moe_host_test.cpp', dependencies: main_dep)
test('own_moe_host', program, suite: ['threads', 'once'], timeout: 600, is_parallel: false)

# The typed suites, which every back end passes. Most are built together and unoptimised, which is by far the quickest; an
# optimised build has those that lean on the compiler by themselves too.
together = {'threads': 'suite/together.cpp', 'staged': 'backend/staged/suites.cpp'}
foreach backend : ['threads', 'staged']
  harness = '-DSHARDWRIGHT_HARNESS="support/harness_@0@.hpp"'.format(backend)
  if backend == 'threads'
    suites = {'together': ['concurrent', 'quick'], 'sweep': ['concurrent'], 'kernels': ['native'], 'token_drop': ['native']}
    if get_option('optimization') in ['2', '3']
      suites += {'reduction': ['native'], 'running': ['native'], 'moe': ['native']}
    endif
  else
    suites = {'together': [], 'sweep': ['once'], 'token_drop': ['once']}  # it has the threads back end's kernels
  endif
  foreach suite, labels : suites
    name = backend + '_' + suite
    program = executable(
      name,
      suite == 'together' ? together[backend] : 'suite' / suite + '_test.cpp',
      cpp_args: harness,
      dependencies: main_dep,
      override_options: suite == 'together' or name == 'staged_token_drop' ? unoptimised : [],
    )
    thinning = name == 'staged_sweep' ? {'SHARDWRIGHT_TEST_THINNING': '4'} : {}
    turn = {'suite': [backend] + labels, 'timeout': 1200, 'is_parallel': suite == 'kernels'}  # which has one rank
    test(name, program, env: thinning, kwargs: turn)
    if backend == 'threads' and suite in ['together', 'sweep']
      test(name + '_not_eager', program, env: {'SHARDWRIGHT_TEST_EAGER': '0'}, kwargs: turn)
    endif
    foreach bytes : backend == 'threads' and suite in ['kernels', 'reduction'] ? ['16', '32'] : []
      test('@0@_@1@_bytes'.format(name, bytes), program, env: {'SHARDWRIGHT_TEST_VECTOR_BYTES': bytes}, kwargs: turn)
    endforeach
  endforeach

  name = 'conformance_' + backend
  program = executable(name, 'conformance/main.cpp', cpp_args: harness, dependencies: [support_dep, json_dep])
  test(name, python, args: [files('conformance/conformance_test.py'), program], suite: ['tools', 'once'], timeout: 1200, is_parallel: false)
endforeach

test('moe_layer', with_torch, args: [files('apps/moe_layer_test.py'), moe_layer], suite: ['tools', 'once'], timeout: 600)
test('demo', python, args: [files('apps/demo_test.py'), demo], suite: 'tools', timeout: 600, is_parallel: false)

foreach name : ['Api', 'MustFail', 'Headers', 'Layers']
  arguments = [files('compile/compile_test.py'), name, meson.get_compiler('cpp').cmd_array()]
  test('compile_' + name, python, args: arguments, suite: name == 'Headers' ? ['compile', 'once'] : 'compile', timeout: 900, priority: -1)
endforeach

foreach name : ['SameBits', 'Neon', 'ClangForArm', 'Lifetimes']
  arguments = [files('compile/flags_test.py'), name, meson.get_compiler('cpp').cmd_array()]
  test('compile_' + name, python, args: arguments, suite: ['compile', 'once'], timeout: 900, priority: -1)
endforeach

# The compiler's hooks for ThreadSanitizer report every access, and the test has a runtime of its own for them.
if meson.get_compiler('cpp').get_id() == 'gcc' and get_option('b_sanitize') == 'none'
  watched = static_library('watched_all_reduce', 'backend/threads/watched_all_reduce.cpp', cpp_args: ['-fsanitize=thread', '-fno-builtin'], dependencies: own_dep)
  program = executable('own_lines', 'backend/threads/lines_test.cpp', link_with: watched, link_args: '-Wl,--wrap=memcpy', dependencies: main_dep)
  test('own_lines', program, suite: ['threads', 'once'], timeout: 600, verbose: true)
endif

# It limits its own address space, which no sanitizer could work in.
program = executable('unit_limits', 'unit/limits_test.cpp', dependencies: main_dep)
test('unit_limits', program, suite: ['unit', 'once'], timeout: 600, is_parallel: false)

subdir('backend/processes')
subdir('backend/mpi')

if has_cuda
  subdir('emulator')
  subdir('backend/nccl')
  subdir('backend/peer')
endif

subdir('interop')

# These show nothing more under a sanitizer.
test('explain', python, args: [files('apps/explain_test.py'), explain_engine], suite: ['tools', 'once'], timeout: 600)
program = executable('troubled_suite', 'apps/troubled_suite.cpp', dependencies: main_dep)
test('gpu_check', python, args: [files('apps/gpu_check_test.py'), program], suite: ['tools', 'once'], timeout: 120, is_parallel: false)
test('excerpts', python, args: [files('api/excerpts_test.py'), meson.get_compiler('cpp').cmd_array()], suite: ['tools', 'once'], timeout: 300)
test('words', python, args: files('compile/words_test.py'), suite: ['compile', 'once'])
slow_tool = {'suite': ['tools', 'once'], 'timeout': 600, 'is_parallel': false}
if xxhash_dep.found() and blas_dep.found()
  test('checkpoint', python, args: [files('apps/checkpoint_test.py'), checkpoint_tool], kwargs: slow_tool)
  foreach name : ['checkpoint_rules', 'checkpoint_jobs']
    test(name, python, args: [files('apps' / name + '_test.py'), checkpoint_tool], suite: ['tools', 'once'], timeout: 600)
  endforeach
  test('architectures', with_torch, args: [files('apps/architectures_test.py'), checkpoint_tool], suite: ['tools', 'once'], timeout: 600)
  test('models', with_torch, args: [files('apps/models_test.py'), checkpoint_tool, gpt2, gpt2_launcher], kwargs: slow_tool)
else
  test('models', skipped[0], args: [skipped[1], skipped[2], 'xxHash and OpenBLAS'], kwargs: slow_tool)
endif
ways = ['WithoutCMake', 'WithCMake']
if has_cuda
  ways += 'Parts.test_cuda'
endif
if mpis.keys().length() > 0
  ways += 'Parts.test_mpi'
endif
foreach way : ways
  test('package_' + way, python, args: [files('package/package_test.py'), way], suite: ['package', 'once'], timeout: 900, priority: -1)
endforeach
