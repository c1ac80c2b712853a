# The part that every build has. It needs nothing of CUDA's.
add_library(polytrace_cuda_operators OBJECT backend.cpp operators.cpp ../fp8.cpp)
polytrace_unity(polytrace_cuda_operators)
target_link_libraries(polytrace_cuda_operators PUBLIC Libtorch::Libtorch polytrace_log ${CMAKE_DL_LIBS})
target_compile_definitions(polytrace_cuda_operators
                           PRIVATE "POLYTRACE_WHY_NO_CUDA=\"${POLYTRACE_WHY_NO_CUDA}\"")
if(POLYTRACE_WHY_NO_CUDA)
  return()
endif()

# Loaded from beside libpolytrace once there are CUDA tensors, and so once PyTorch has loaded all
# that it needs. Hence it has no search path.
add_library(polytrace_cuda MODULE device.cu library.cpp)
set_target_properties(
  polytrace_cuda
  PROPERTIES CUDA_STANDARD 17
             CUDA_RUNTIME_LIBRARY Shared
             SKIP_BUILD_RPATH ON
             LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/src")
target_include_directories(polytrace_cuda SYSTEM PRIVATE ${CUDA_HEADER_FOLDERS})
target_link_libraries(
  polytrace_cuda PRIVATE Libtorch::Libtorch "${Libtorch_LIBRARY_DIR}/libc10_cuda.so"
                         "${Libtorch_LIBRARY_DIR}/libtorch_cuda.so")
target_link_options(polytrace_cuda PRIVATE LINKER:--no-undefined)

install(TARGETS polytrace_cuda LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
if(POLYTRACE_PYTHON)
  install(TARGETS polytrace_cuda LIBRARY DESTINATION polytrace COMPONENT python EXCLUDE_FROM_ALL)
endif()
