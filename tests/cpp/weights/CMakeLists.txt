polytrace_test(
  weights_test
  SOURCES weights_test.cpp
  LIBRARIES example_models polytrace::polytrace)
