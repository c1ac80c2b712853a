find_package(GTest REQUIRED)

# One GoogleTest program, run by CTest as a whole: loading libtorch for each case is slow.
function(polytrace_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

add_subdirectory(api)
add_subdirectory(checkpoint)
add_subdirectory(compiler)
add_subdirectory(cuda)
add_subdirectory(guards)
add_subdirectory(kernels)
add_subdirectory(rules)
add_subdirectory(store)
