polytrace_test(
  store_test
  SOURCES cli_parts_test.cpp
          counters_test.cpp
          damage_test.cpp
          entry_test.cpp
          folder_test.cpp
          processes_test.cpp
          settings_test.cpp
          store_test.cpp
          threads_test.cpp
          "${PROJECT_SOURCE_DIR}/tools/cli/alignment.cpp"
          "${PROJECT_SOURCE_DIR}/tools/cli/text.cpp"
  LIBRARIES polytrace_store)
polytrace_unity(store_test)
target_compile_definitions(store_test PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
