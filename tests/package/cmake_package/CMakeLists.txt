cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

find_package(shardwright REQUIRED)
add_executable(first_program first_program.cpp)
target_link_libraries(first_program PRIVATE shardwright::shardwright)
