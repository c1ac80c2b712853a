polytrace_test(
  compiler_test
  SOURCES editor_test.cpp modes_test.cpp rewrites_test.cpp
  LIBRARIES polytrace::polytrace)
polytrace_unity(compiler_test)
