add_subdirectory(rules)
add_library(
  polytrace_trace OBJECT
  generalization.cpp
  generalizer.cpp
  interception.cpp
  loans.cpp
  modes.cpp
  proxy.cpp
  recorder.cpp
  recorder_loans.cpp
  symbolic_number.cpp
  tape.cpp)
target_link_libraries(polytrace_trace PUBLIC polytrace_graph polytrace_log polytrace_rules
                                             Libtorch::Libtorch)
polytrace_unity(polytrace_trace)
