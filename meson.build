project(
  'shardwright',
  'cpp',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0',
  default_options: [
    'cpp_std=c++20',
    'cuda_std=c++20',
    'optimization=2',
    'debug=false',
    'warning_level=3',
    'pkgconfig.relocatable=true',
  ],
)

shardwright_dep = declare_dependency(
  include_directories: 'include',
  dependencies: dependency('threads'),
)
meson.override_dependency('shardwright', shardwright_dep)

# Partial aggregate initialisers are how this code base says "the rest is default".
warnings = ['-Wconversion', '-Wshadow', '-Wno-missing-field-initializers']
own_dep = declare_dependency(
  dependencies: shardwright_dep,
  compile_args: meson.get_compiler('cpp').get_supported_arguments(warnings),
)

if get_option('python')
  subdir('python')
elif not meson.is_subproject()
  subdir('packaging')
endif

checkpoint_deps = []
foreach name : ['nlohmann_json', 'libxxhash']
  checkpoint_deps += dependency(name, required: get_option('checkpoint'), include_type: 'system')
endforeach
if checkpoint_deps[0].found() and checkpoint_deps[1].found()
  executable(
    'shardwright-checkpoint',
    'apps/checkpoint/tool.cpp',
    dependencies: [own_dep] + checkpoint_deps,
    install: true,
    install_dir: get_option('python') ? python.get_install_dir() / 'shardwright' : get_option('bindir'),
  )
endif

# Older versions miss header changes in CUDA sources.
developer = get_option('developer').disable_auto_if(meson.is_subproject()).require(
  meson.version().version_compare('>=1.12'),
  error_message: 'it needs Meson 1.12, which tools/test installs',
)
if developer.allowed() and meson.version().version_compare('>=1.12')
  json_dep = dependency('nlohmann_json', include_type: 'system')
  tool_cache = get_option('tool_cache')
  dlpack_dep = declare_dependency(compile_args: tool_cache == '' ? [] : '-isystem' + tool_cache / 'dlpack/include')
  dlpack_is_versioned = meson.get_compiler('cpp').has_header_symbol(
    'dlpack/dlpack.h',
    'DLPACK_MAJOR_VERSION',
    dependencies: dlpack_dep,
  )
  unoptimised = ['optimization=0']  # for programs that take longer to build than to run

  # An older toolkit would refuse C++20 as soon as its language was added.
  nvcc_program = find_program('nvcc', required: get_option('cuda'))
  has_cuda = false
  if nvcc_program.found()
    release = run_command(nvcc_program, '--version', check: true).stdout().split('release ')[-1].split(',')[0]
    cuda = get_option('cuda').require(release.version_compare('>=13'), error_message: 'it needs CUDA Toolkit 13')
    if add_languages('cuda', required: cuda, native: false)
      nvcc = meson.get_compiler('cuda')
      nccl_dep = nvcc.find_library('nccl', required: cuda)
      has_cuda = nccl_dep.found()
    endif
  endif

  mpis = {}
  foreach library, package : get_option('mpi').allowed() ? {'openmpi': 'ompi-c', 'mpich': 'mpich'} : {}
    found = dependency(package, required: false, method: 'pkg-config', include_type: 'system')
    mpis += found.found() ? {library: found} : {}
  endforeach
  get_option('mpi').require(mpis.keys().length() > 0, error_message: 'it needs Open MPI or MPICH')
  mpirun = find_program('tools/mpirun')

  subdir('examples')
  subdir('apps')
  subdir('tools')
  subdir('tests')
  subdir('bench')
endif
