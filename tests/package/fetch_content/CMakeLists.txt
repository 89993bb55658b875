cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

include(FetchContent)
if(DEFINED REPOSITORY)
  FetchContent_Declare(shardwright GIT_REPOSITORY ${REPOSITORY} GIT_TAG main)
else()
  FetchContent_Declare(shardwright URL ${ARCHIVE})
endif()
FetchContent_MakeAvailable(shardwright)
add_executable(first_program first_program.cpp)
target_link_libraries(first_program PRIVATE shardwright::shardwright)

message(STATUS "Shardwright ${shardwright_VERSION}")
