executable('threads_bench', 'threads_bench.cpp', dependencies: own_dep, build_by_default: false)

mpi_dep = dependency('mpi', language: 'cpp', required: get_option('mpi'), include_type: 'system')
if mpi_dep.found()
  executable(
    'mpi_peer',
    'mpi_peer.cpp',
    dependencies: [own_dep, mpi_dep],
    override_options: ['optimization=3'],
    build_by_default: false,
  )
endif
