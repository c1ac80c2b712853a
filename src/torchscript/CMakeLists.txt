add_library(
  polytrace_torchscript OBJECT
  apart.cpp
  archive.cpp
  body.cpp
  check.cpp
  condition.cpp
  diagnosis.cpp
  dispatch.cpp
  lowering.cpp
  progress.cpp
  syntax.cpp)
polytrace_unity(polytrace_torchscript)
target_link_libraries(polytrace_torchscript PUBLIC polytrace_store Libtorch::Libtorch)
