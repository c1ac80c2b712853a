polytrace_test(
  api_test
  SOURCES callables_test.cpp diffusion_test.cpp disk_test.cpp fallback_test.cpp
          following_test.cpp options_test.cpp resources_test.cpp state_test.cpp sweep_test.cpp
          torchscript_test.cpp
  LIBRARIES example_models polytrace::polytrace)
polytrace_unity(api_test)
target_compile_options(api_test PRIVATE -g1)
# The tests start more threads than there may be cores, and a spinning one would hold up the rest.
set_tests_properties(api_test PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
