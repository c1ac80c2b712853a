add_library(polytrace_store STATIC entry.cpp folder.cpp settings.cpp store.cpp)
target_link_libraries(
  polytrace_store
  PUBLIC polytrace_graph
  PRIVATE polytrace_log)
