foreach name : ['threads_bench', 'moe_bench', 'drop_bench']
  executable(name, name + '.cpp', dependencies: own_dep, build_by_default: false)
endforeach

mpi_dep = mpis.get('openmpi', dependency('', required: false))
if mpi_dep.found()
  executable('mpi_bench', 'mpi_bench.cpp', dependencies: [own_dep, mpi_dep], build_by_default: false)
endif
foreach name : mpi_dep.found() ? ['mpi_peer', 'moe_mpi_peer'] : []
  executable(
    name,
    name + '.cpp',
    dependencies: [own_dep, mpi_dep],
    override_options: ['optimization=3'],
    build_by_default: false,
  )
endforeach
