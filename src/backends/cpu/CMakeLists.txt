find_package(hwy 1.0 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

polytrace_layer(backends/cpu SEPARATELY USES ops LIBRARIES hwy::hwy)
# By flag, since OpenMP::OpenMP_CXX names the system's runtime and libtorch's copy is the one loaded.
separate_arguments(openmp_flags NATIVE_COMMAND "${OpenMP_CXX_FLAGS}")
target_compile_options(polytrace_cpu PRIVATE ${openmp_flags})
target_link_options(polytrace_cpu INTERFACE ${openmp_flags})

# Register tiles are arrays of vectors, which scalable targets do not allow. The x86 targets that
# are left out would only repeat a narrower one's code.
set(unused_targets HWY_SVE HWY_SVE2 HWY_SVE_256 HWY_SVE2_128 HWY_RVV HWY_SSSE3 HWY_AVX3_DL)
list(JOIN unused_targets | unused_targets)
target_compile_definitions(polytrace_cpu PUBLIC "HWY_DISABLED_TARGETS=(${unused_targets})")
