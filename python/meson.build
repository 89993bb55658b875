# The Python package, as pip builds it.
python = import('python').find_installation(pure: false)
nanobind = run_command(python, '-c', 'import nanobind; print(*nanobind.__path__)', check: true).stdout().strip()
nanobind_dep = declare_dependency(
  compile_args: ['-isystem' + nanobind / 'include', '-isystem' + nanobind / 'ext/robin_map/include'],
  dependencies: python.dependency(include_type: 'system'),
)

nanobind_library = static_library(
  'nanobind',
  nanobind / 'src/nb_combined.cpp',
  cpp_args: ['-fno-strict-aliasing', '-w'],
  dependencies: nanobind_dep,
  gnu_symbol_visibility: 'inlineshidden',
)
# It takes most of the time, and ccache can keep it from one environment to the next since it needs no Python.
calls_library = static_library(
  'calls',
  'native/calls.cpp',
  'native/router.cpp',
  'native/explain.cpp',
  'native/group.cpp',
  'native/messages.cpp',
  'native/token_drop.cpp',
  dependencies: own_dep,
  gnu_symbol_visibility: 'inlineshidden',
)
python.extension_module(
  '_native',
  'native/interpreter.cpp',
  'native/module.cpp',
  dependencies: [own_dep, nanobind_dep],
  link_with: [calls_library, nanobind_library],
  install: true,
  subdir: 'shardwright',
)

install_subdir('shardwright', install_dir: python.get_install_dir(), exclude_directories: ['__pycache__', 'torch/__pycache__'])
install_subdir('../include', install_dir: python.get_install_dir() / 'shardwright')
