find_package(spdlog REQUIRED)
polytrace_layer(log SEPARATELY)
target_link_libraries(polytrace_log PRIVATE spdlog::spdlog)
