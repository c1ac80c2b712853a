find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)

# `show` tells a dtype from a number by the operator's schema, and must not load libtorch for that.
file(READ "${Libtorch_INCLUDE_DIR}/ATen/RegistrationDeclarations.h" declarations)
string(REGEX MATCHALL "aten::[^\"\n]*(ScalarType|Layout|MemoryFormat)[^\"\n]*" schemas "${declarations}")
string(REPLACE "*, " "" schemas "${schemas}")
list(JOIN schemas "\n" schemas)
file(CONFIGURE OUTPUT generated/schemas.h @ONLY
     CONTENT "#include <string_view>\nconstexpr std::string_view kSchemas = R\"~(\n@schemas@)~\";\n")

add_executable(
  polytrace_cli
  alignment.cpp
  axes.cpp
  catalog.cpp
  describe.cpp
  diff.cpp
  enumerations.cpp
  grid.cpp
  hand_over.cpp
  inspect.cpp
  list.cpp
  main.cpp
  maintain.cpp
  map.cpp
  match.cpp
  shapes.cpp
  text.cpp
  why.cpp)
polytrace_unity(polytrace_cli)
set_target_properties(polytrace_cli PROPERTIES OUTPUT_NAME polytrace)
target_include_directories(polytrace_cli SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS
                                                POLYTRACE_VERSION="${PROJECT_VERSION}")
target_link_libraries(polytrace_cli PRIVATE polytrace_store CLI11::CLI11
                                            nlohmann_json::nlohmann_json)

# The verbs that need libtorch. `polytrace` looks for this program beside itself.
add_executable(polytrace_cli_torchscript text.cpp torchscript_main.cpp)
polytrace_unity(polytrace_cli_torchscript)
set_target_properties(polytrace_cli_torchscript PROPERTIES OUTPUT_NAME polytrace-torchscript
                                                           INSTALL_RPATH "${Libtorch_LIBRARY_DIR}")
target_link_libraries(polytrace_cli_torchscript PRIVATE polytrace_torchscript polytrace_trace
                                                        polytrace_ir nlohmann_json::nlohmann_json)
