project('consumer', 'cpp', default_options: ['cpp_std=c++20'])
executable('first_program', 'first_program.cpp', dependencies: dependency('shardwright'))
