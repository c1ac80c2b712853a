find_package(spdlog REQUIRED)
add_library(polytrace_log STATIC log.cpp)
target_link_libraries(polytrace_log PRIVATE spdlog::spdlog)
