# The tests spend less time in these programs than optimising them would take.
app = {'override_options': get_option('b_ndebug') == 'true' ? [] : unoptimised, 'build_by_default': false}

demo = executable('demo', 'checkpoint/demo.cpp', dependencies: [own_dep, json_dep], kwargs: app)
processes_demo = executable('demo_processes', 'checkpoint/demo_processes.cpp', dependencies: [own_dep, json_dep], kwargs: app)
mpi_demos = {}
foreach library, mpi_dep : mpis
  demo_mpi = executable('demo_' + library, 'checkpoint/demo_mpi.cpp', dependencies: [own_dep, json_dep, mpi_dep], kwargs: app)
  mpi_demos += {library: demo_mpi}
endforeach

xxhash_dep = dependency('libxxhash', required: false, include_type: 'system')
if xxhash_dep.found()
  checkpoint_tool = executable('checkpoint_tool', 'checkpoint/tool.cpp', dependencies: [own_dep, json_dep, xxhash_dep], kwargs: app)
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
  gpt2 = executable('gpt2_example', 'gpt2/main.cpp', dependencies: [own_dep, json_dep, blas_dep, gpt2_mpi_dep], kwargs: app)
endif
