foreach name : ['first_program', 'quick_start', 'token_drop']
  test(name, executable(name, name + '.cpp', dependencies: own_dep), suite: ['examples', 'quick'])
endforeach

demo = executable('demo', 'checkpoint/demo.cpp', dependencies: [own_dep, json_dep])
moe_layer = executable('moe_layer', 'moe_layer.cpp', dependencies: [own_dep, json_dep])
