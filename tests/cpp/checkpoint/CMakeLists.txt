polytrace_test(
  checkpoint_test
  SOURCES checkpoint_test.cpp
  LIBRARIES example_models polytrace::polytrace)
