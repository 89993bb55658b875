foreach name : ['first_program', 'quick_start', 'token_drop', 'tutorial']
  test(name, executable(name, name + '.cpp', dependencies: own_dep, override_options: unoptimised), suite: ['examples', 'quick'])
endforeach

foreach name : ['loop_program', 'fsdp', 'pipeline', 'ring_attention', 'paged_cache', 'heat', 'recovery']
  test(name, executable(name, name + '.cpp', dependencies: own_dep, override_options: unoptimised), suite: ['examples', 'once'])
endforeach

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
