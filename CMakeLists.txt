cmake_minimum_required(VERSION 3.22)
project(polytrace VERSION 0.1.0 LANGUAGES CXX)

option(POLYTRACE_PYTHON "Build the Python extension" OFF)
option(POLYTRACE_TESTS "Build the tests and examples" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
# Keeps the checkout's path out of error messages, so that another checkout can reuse the objects.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>")
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")

if(POLYTRACE_PYTHON)
  include(cmake/PythonTorch.cmake)
endif()
find_package(Libtorch 2.11 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
include(GNUInstallDirs)
include(cmake/Cuda.cmake)

include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/src"
                    "${PROJECT_SOURCE_DIR}/include")

# Small files over libtorch's large headers compile, and are linted, several times faster as one.
function(polytrace_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

add_subdirectory(guards)
add_subdirectory(src)
add_subdirectory(tools/cli)
include(cmake/Install.cmake)
if(POLYTRACE_PYTHON)
  add_subdirectory(python)
endif()
if(POLYTRACE_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests/cpp)
endif()
