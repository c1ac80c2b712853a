polytrace_test(
  guards_test
  SOURCES explore_test.cpp expr_test.cpp guard_set_test.cpp print_test.cpp
  LIBRARIES polytrace_explore polytrace_guards)
