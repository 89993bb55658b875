# The programs under calls/ need several MPIs, and are built by the script there.
as_peer = {
  'cpp_args': meson.get_compiler('cpp').get_supported_arguments('-march=native'),
  'override_options': ['optimization=3'],
  'build_by_default': false,
}

limits = static_library('limits', 'limits.cpp', dependencies: own_dep, kwargs: as_peer)
foreach name : ['threads_bench', 'moe_bench', 'drop_bench']
  executable(name, name + '.cpp', dependencies: own_dep, link_with: limits, build_by_default: false)
endforeach

mpi_dep = mpis.get('openmpi', dependency('', required: false))
foreach name : mpi_dep.found() ? ['mpi_bench', 'reshard_bench', 'loop_bench'] : []
  executable(name, name + '.cpp', dependencies: [own_dep, mpi_dep], build_by_default: false)
endforeach
foreach name : mpi_dep.found() ? ['mpi_peer', 'moe_mpi_peer', 'loop_mpi_peer'] : []
  executable(name, name + '.cpp', dependencies: [own_dep, mpi_dep], kwargs: as_peer)
endforeach
