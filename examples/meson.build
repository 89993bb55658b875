first_program = executable('first_program', 'first_program.cpp', dependencies: own_dep)
