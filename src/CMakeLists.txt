add_subdirectory(kernels)
add_subdirectory(trace/rules)
