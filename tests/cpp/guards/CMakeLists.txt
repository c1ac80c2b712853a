polytrace_test(
  guards_test
  SOURCES expr_test.cpp guard_set_test.cpp print_test.cpp
  LIBRARIES polytrace_guards)
