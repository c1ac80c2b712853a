add_library(
  polytrace_rules STATIC
  attention.cpp
  call.cpp
  convolution.cpp
  factories.cpp
  indexing.cpp
  joining.cpp
  matrix_products.cpp
  normalization.cpp
  padding.cpp
  pointwise.cpp
  pooling.cpp
  reductions.cpp
  resampling.cpp
  shape_rules.cpp
  slicing.cpp
  views.cpp)
target_link_libraries(polytrace_rules PUBLIC polytrace_guards Libtorch::Libtorch)
