polytrace_test(
  rules_test
  SOURCES cases.cpp precedents_test.cpp rules_test.cpp
  LIBRARIES polytrace::polytrace)
polytrace_unity(rules_test)
