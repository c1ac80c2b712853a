add_library(example_models STATIC autoencoder.cpp blocks.cpp unet.cpp)
polytrace_unity(example_models)
target_link_libraries(example_models PUBLIC Libtorch::Libtorch)
# Line tables let each guard name the line of the model that caused it.
target_compile_options(example_models PRIVATE -g1)

add_executable(denoise denoise.cpp)
target_link_libraries(denoise PRIVATE example_models polytrace::polytrace)

add_test(NAME denoise_example COMMAND denoise)
set_tests_properties(
  denoise_example PROPERTIES ENVIRONMENT POLYTRACE_CACHE_DIR=off PASS_REGULAR_EXPRESSION
                             "UNetImpl: 10 replays, 0 confirmations, 2 recordings, 0 fallbacks")

# Run by the Python tests, which make the files that they need.
add_executable(run_export run_export.cpp)
target_link_libraries(run_export PRIVATE Libtorch::Libtorch)
add_executable(round_trip round_trip.cpp)
target_link_libraries(round_trip PRIVATE example_models polytrace::polytrace)

# Run by `./run bench following`.
add_executable(bench_key "${PROJECT_SOURCE_DIR}/tools/bench/key.cpp")
target_link_libraries(bench_key PRIVATE example_models polytrace::polytrace)
