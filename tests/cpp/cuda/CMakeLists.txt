polytrace_test(
  cuda_indexing_test
  SOURCES indexing_test.cpp
  LIBRARIES Libtorch::Libtorch)

# tests/python/accelerator.py loads this, to run the GPU's tests on the CPU.
add_library(cuda_emulator MODULE emulator.cpp)
target_link_libraries(cuda_emulator PRIVATE polytrace::polytrace)
target_compile_options(cuda_emulator PRIVATE -O1)
# It has to find the copy of libpolytrace that Python has loaded.
set_target_properties(cuda_emulator PROPERTIES SKIP_BUILD_RPATH ON)

target_sources(api_test PRIVATE precision_test.cpp)
