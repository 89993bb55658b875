foreach name : ['first_program', 'quick_start', 'token_drop', 'tutorial']
  test(name, executable(name, name + '.cpp', dependencies: own_dep, override_options: unoptimised), suite: ['examples', 'quick'])
endforeach

demo = executable('demo', 'checkpoint/demo.cpp', dependencies: [own_dep, json_dep])
mpi_demos = {}
foreach library, mpi_dep : mpis
  demo_mpi = executable('demo_' + library, 'checkpoint/demo_mpi.cpp', dependencies: [own_dep, json_dep, mpi_dep], build_by_default: false)
  mpi_demos += {library: demo_mpi}
endforeach

# The tests spend less time in these two programs than optimising them would take.
model_program = {'override_options': get_option('b_ndebug') == 'true' ? [] : unoptimised, 'build_by_default': false}
xxhash_dep = dependency('libxxhash', required: false, include_type: 'system')
if xxhash_dep.found()
  checkpoint_tool = executable('checkpoint_tool', 'checkpoint/tool.cpp', dependencies: [own_dep, json_dep, xxhash_dep], kwargs: model_program)
endif
blas_dep = dependency('openblas', required: false, method: 'pkg-config', include_type: 'system')
gpt2_mpi_dep = declare_dependency(compile_args: '-DGPT2_WITHOUT_MPI')
gpt2_launcher = []
foreach library, mpi_dep : mpis
  gpt2_mpi_dep = mpi_dep
  gpt2_launcher = [mpirun.full_path(), library]
  break
endforeach
if blas_dep.found()
  gpt2 = executable('gpt2_example', 'gpt2/main.cpp', dependencies: [own_dep, json_dep, blas_dep, gpt2_mpi_dep], kwargs: model_program)
endif

moe_layer = executable('moe_layer', 'moe_layer.cpp', dependencies: [own_dep, json_dep], override_options: unoptimised)

test(
  'cxx17',
  executable(
    'cxx17',
    'cxx17/main.cpp',
    link_with: static_library('resharder', 'cxx17/resharder.cpp', dependencies: own_dep, override_options: unoptimised),
    override_options: ['cpp_std=c++17'],
  ),
  suite: ['examples', 'once'],
)

no_exceptions = executable(
  'no_exceptions',
  'no_exceptions.cpp',
  dependencies: own_dep,
  override_options: unoptimised + ['cpp_eh=none', 'cpp_rtti=false'],
)
test('no_exceptions', no_exceptions, suite: ['examples', 'once'])

if dlpack_is_versioned
  pytorch_library = shared_library(
    'reshard',
    'pytorch/reshard.cpp',
    dependencies: [own_dep, dlpack_dep],
    override_options: unoptimised,
  )
endif
