find_package(nlohmann_json 3.9 REQUIRED)

add_library(polytrace_checkpoints OBJECT load.cpp names.cpp safetensors.cpp wording.cpp)
polytrace_unity(polytrace_checkpoints)
target_link_libraries(polytrace_checkpoints PRIVATE Libtorch::Libtorch nlohmann_json::nlohmann_json)

add_library(polytrace_gathers OBJECT fuse_gathers.cpp gather.cpp outbox.cpp ranks.cpp)
polytrace_unity(polytrace_gathers)
target_link_libraries(polytrace_gathers PRIVATE Libtorch::Libtorch)

target_link_libraries(polytrace PRIVATE polytrace_checkpoints polytrace_gathers)
