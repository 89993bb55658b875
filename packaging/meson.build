# What `meson install` installs. Nothing here depends on the machine, so it all goes under the data folder.
install_subdir('../include/shardwright', install_dir: get_option('includedir'))
install_data('../LICENSE', install_dir: get_option('datadir') / 'licenses/shardwright')

import('pkgconfig').generate(
  name: 'shardwright',
  description: 'Moves sharded tensors between the ranks of a device mesh (C++20, header-only)',
  libraries: '-pthread',
  install_dir: get_option('datadir') / 'pkgconfig',
)

cmake_dir = get_option('datadir') / 'cmake/shardwright'
values = configuration_data({'VERSION': meson.project_version(), 'INCLUDE_DIR': get_option('includedir')})
import('cmake').configure_package_config_file(
  name: 'shardwright',
  input: 'shardwrightConfig.cmake.in',
  configuration: values,
  install_dir: cmake_dir,
)
# Meson's own version file would need CMake on the installing machine.
configure_file(
  input: 'shardwrightConfigVersion.cmake.in',
  output: '@BASENAME@',
  configuration: values,
  install_dir: cmake_dir,
)
install_data('shardwrightTargets.cmake', install_dir: cmake_dir)
