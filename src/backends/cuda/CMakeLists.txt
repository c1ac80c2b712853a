# The part that every build has. It needs nothing of CUDA's.
polytrace_layer(backends/cuda EXCEPT library.cpp USES ops LIBRARIES ${CMAKE_DL_LIBS})
target_compile_definitions(polytrace_cuda PRIVATE "POLYTRACE_WHY_NO_CUDA=\"${POLYTRACE_WHY_NO_CUDA}\"")
if(POLYTRACE_WHY_NO_CUDA)
  return()
endif()

# Loaded from beside libpolytrace once there are CUDA tensors, and so once PyTorch has loaded all
# that it needs. Hence it has no search path.
add_library(polytrace_cuda_library MODULE device.cu library.cpp)
set_target_properties(
  polytrace_cuda_library
  PROPERTIES OUTPUT_NAME polytrace_cuda
             CUDA_STANDARD 17
             CUDA_RUNTIME_LIBRARY Shared
             SKIP_BUILD_RPATH ON
             LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/src")
target_include_directories(polytrace_cuda_library SYSTEM PRIVATE ${CUDA_HEADER_FOLDERS})
target_link_libraries(
  polytrace_cuda_library PRIVATE Libtorch::Libtorch "${Libtorch_LIBRARY_DIR}/libc10_cuda.so"
                         "${Libtorch_LIBRARY_DIR}/libtorch_cuda.so")
target_link_options(polytrace_cuda_library PRIVATE LINKER:--no-undefined)

install(TARGETS polytrace_cuda_library LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
if(POLYTRACE_PYTHON)
  install(TARGETS polytrace_cuda_library LIBRARY DESTINATION polytrace COMPONENT python EXCLUDE_FROM_ALL)
endif()
