program = executable('dlpack', 'dlpack_test.cpp', dependencies: [main_dep, dlpack_dep], override_options: unoptimised)
test('dlpack', program, suite: 'interop')

# These show nothing more under a sanitizer.
once = ['interop', 'once']
skipped = [find_program('sh'), '-c', 'echo "skipped: this needs $0"; exit 77']

if dlpack_is_versioned
  # The distribution's own header may be older than the versioned form.
  program = executable('dlpack_system', 'dlpack_test.cpp', dependencies: main_dep, override_options: unoptimised)
  test('dlpack_system', program, suite: once)
  test('pytorch', with_torch, args: [files('pytorch_test.py'), pytorch_library], suite: once, timeout: 600)
else
  foreach name : ['dlpack_versioned', 'pytorch']
    test(name, skipped[0], args: [skipped[1], skipped[2], 'DLPack 1.0'], suite: once)
  endforeach
endif

if has_cuda
  program = executable(
    'mdspan',
    'mdspan_test.cpp',
    cpp_args: ['-isystem', emulator_toolkit_include / 'cccl', '-DCCCL_ENABLE_ASSERTIONS'],
    dependencies: main_dep,
    override_options: unoptimised,
  )
  test('mdspan', program, suite: once)
else
  test('mdspan', skipped[0], args: [skipped[1], skipped[2], 'the CUDA Toolkit\'s mdspan'], suite: once)
endif

arguments = [files('misuse_test.py'), no_exceptions, meson.get_compiler('cpp').cmd_array()]
test('interop_misuse', python, args: arguments, suite: once, timeout: 600)
