polytrace_test(
  rules_test
  SOURCES cases.cpp rules_test.cpp
  LIBRARIES polytrace_ir)
