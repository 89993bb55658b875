foreach name : ['threads_bench', 'moe_bench', 'drop_bench']
  executable(name, name + '.cpp', dependencies: own_dep, build_by_default: false)
endforeach

mpi_dep = mpis.get('openmpi', dependency('', required: false))
foreach name : mpi_dep.found() ? ['mpi_bench', 'reshard_bench'] : []
  executable(name, name + '.cpp', dependencies: [own_dep, mpi_dep], build_by_default: false)
endforeach
foreach name : mpi_dep.found() ? ['mpi_peer', 'moe_mpi_peer'] : []
  executable(
    name,
    name + '.cpp',
    dependencies: [own_dep, mpi_dep],
    override_options: ['optimization=3'],
    build_by_default: false,
  )
endforeach
