add_subdirectory(graph)
add_subdirectory(kernels)
add_subdirectory(log)
add_subdirectory(passes)
add_subdirectory(store)
add_subdirectory(torchscript)
add_subdirectory(trace)

add_library(
  polytrace SHARED
  api/engine.cpp
  api/module_state.cpp
  api/source_line.cpp
  api/studies.cpp
  api/torchscript.cpp
  api/value_tree.cpp
  replay/capturable.cpp
  replay/captured.cpp
  replay/graph_cache.cpp
  replay/journal.cpp
  replay/plan.cpp
  runtime/cache.cpp
  runtime/coverage.cpp
  runtime/function.cpp
  runtime/keys.cpp
  runtime/learn.cpp
  runtime/report.cpp
  runtime/schedule.cpp
  runtime/verify.cpp)
polytrace_unity(polytrace)
add_library(polytrace::polytrace ALIAS polytrace)
target_compile_features(polytrace PUBLIC cxx_std_20)
target_include_directories(polytrace PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(
  polytrace
  PUBLIC Libtorch::Libtorch
  PRIVATE polytrace_torchscript polytrace_trace polytrace_passes polytrace_kernels polytrace_store
          polytrace_cuda_operators)
if(TARGET polytrace_cuda)
  add_dependencies(polytrace polytrace_cuda)
endif()

# GCC's libbacktrace gives the lines of guards in C++ models. Without it they name the wrap call.
find_library(BACKTRACE_LIBRARY libbacktrace.a HINTS ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
find_file(BACKTRACE_HEADER backtrace.h HINTS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
if(BACKTRACE_LIBRARY AND BACKTRACE_HEADER)
  target_link_libraries(polytrace PRIVATE "${BACKTRACE_LIBRARY}")
  set_property(
    SOURCE api/source_line.cpp
    PROPERTY COMPILE_DEFINITIONS "POLYTRACE_BACKTRACE_HEADER=\"${BACKTRACE_HEADER}\""
             "POLYTRACE_SOURCE_FOLDER=\"${PROJECT_SOURCE_DIR}/src/\""
             "POLYTRACE_GUARDS_FOLDER=\"${PROJECT_SOURCE_DIR}/guards/\"")
endif()

# Adds its own sources to the library.
add_subdirectory(weights)
