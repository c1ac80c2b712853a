# The store and what it needs, without libtorch, for tools/sanitize.
cmake_minimum_required(VERSION 3.22)
project(polytrace_sanitize LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../../../..")
include_directories("${root}" "${root}/src")
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
include("${root}/cmake/Layers.cmake")
foreach(part guards src/graph src/log src/store)
  add_subdirectory("${root}/${part}" "${part}")
endforeach()

add_executable(entry_fuzzer ../entry_fuzzer.cpp)
target_link_libraries(entry_fuzzer PRIVATE polytrace_store -fsanitize=fuzzer)

find_package(GTest REQUIRED)
add_executable(threads_test ../threads_test.cpp)
target_link_libraries(threads_test PRIVATE polytrace_store GTest::gmock GTest::gtest_main)
