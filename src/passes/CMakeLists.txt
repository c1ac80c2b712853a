add_library(
  polytrace_passes OBJECT
  accept_any_layout.cpp
  analysis.cpp
  cuda_nodes.cpp
  drop_copies.cpp
  drop_no_ops.cpp
  drop_unused_casts.cpp
  fold_norm.cpp
  fold_padding.cpp
  fold_upsample.cpp
  fuse_additions.cpp
  fuse_cuda_additions.cpp
  fuse_cuda_group_norm.cpp
  fuse_cuda_layer_norm.cpp
  fuse_geglu.cpp
  fuse_norm_silu.cpp
  make_functional.cpp
  merge_projections.cpp
  passes.cpp
  recognize_silu.cpp
  touchy_values.cpp
  use_cuda_kernels.cpp
  use_fp8.cpp
  use_own_attention.cpp
  use_own_kernels.cpp)
polytrace_unity(polytrace_passes)
target_link_libraries(polytrace_passes PUBLIC Libtorch::Libtorch)
