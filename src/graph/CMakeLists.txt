polytrace_layer(graph SEPARATELY USES guards)
target_include_directories(polytrace_graph SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
