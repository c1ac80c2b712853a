add_library(polytrace_graph STATIC graph.cpp hasher.cpp specialization.cpp)
target_include_directories(polytrace_graph SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
target_link_libraries(polytrace_graph PUBLIC polytrace_guards)
