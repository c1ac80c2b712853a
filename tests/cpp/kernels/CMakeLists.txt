polytrace_test(
  kernels_test
  SOURCES arena_test.cpp convolution_test.cpp operators_test.cpp
  LIBRARIES polytrace_cpu polytrace_ops polytrace_ir)
# The tests start more threads than there may be cores, and a spinning one would hold up the rest.
set_tests_properties(kernels_test PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
