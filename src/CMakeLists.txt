find_package(nlohmann_json 3.9 REQUIRED)

# Without libtorch.
add_subdirectory(log)
add_subdirectory(graph)
add_subdirectory(store)
polytrace_layer(explore SEPARATELY USES guards)

polytrace_layer(rules SEPARATELY USES guards LIBRARIES Libtorch::Libtorch)
polytrace_layer(ir USES rules)
polytrace_layer(trace USES ir graph log)
polytrace_layer(ops USES ir log)
add_subdirectory(backends/cpu)
add_subdirectory(backends/cuda)
polytrace_layer(distributed USES cpu graph)
polytrace_layer(passes USES ops)
polytrace_layer(replay USES passes trace cpu cuda)
polytrace_layer(follow USES replay)
polytrace_layer(runtime USES follow store)
polytrace_layer(sweeping SEPARATELY USES runtime explore)
polytrace_layer(torchscript USES sweeping)
polytrace_layer(checkpoint USES graph LIBRARIES Libtorch::Libtorch nlohmann_json::nlohmann_json)
polytrace_layer(api USES torchscript)

add_library(polytrace SHARED)
add_library(polytrace::polytrace ALIAS polytrace)
target_compile_features(polytrace PUBLIC cxx_std_20)
target_include_directories(polytrace PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(
  polytrace
  PUBLIC Libtorch::Libtorch
  PRIVATE polytrace_api
          polytrace_checkpoint
          polytrace_cuda
          polytrace_distributed
          polytrace_follow
          polytrace_ir
          polytrace_ops
          polytrace_passes
          polytrace_replay
          polytrace_runtime
          polytrace_torchscript
          polytrace_trace)
if(TARGET polytrace_cuda_library)
  add_dependencies(polytrace polytrace_cuda_library)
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
