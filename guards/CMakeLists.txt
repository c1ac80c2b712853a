add_library(
  polytrace_guards STATIC
  arithmetic.cpp
  cases.cpp
  comparison.cpp
  division.cpp
  expr.cpp
  facts.cpp
  guard_set.cpp
  interval.cpp
  polynomial.cpp
  print.cpp
  simplify.cpp)
# A fused multiply-add would round differently from Python.
target_compile_options(polytrace_guards PRIVATE -ffp-contract=off)
set_target_properties(polytrace_guards PROPERTIES VISIBLE_FOLDERS guards)
