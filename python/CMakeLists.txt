find_library(TORCH_PYTHON_LIBRARY torch_python HINTS "${Libtorch_LIBRARY_DIR}" "${Libtorch_ROOT}/lib"
             REQUIRED)

python_add_library(
  _C
  MODULE
  WITH_SOABI
  extension/arguments.cpp
  extension/bytecode.cpp
  extension/checks.cpp
  extension/engine.cpp
  extension/module.cpp
  extension/objects.cpp
  extension/policy.cpp
  extension/python_call.cpp
  extension/result.cpp
  extension/snapshot_code.cpp
  extension/snapshot_objects.cpp
  extension/torch_objects.cpp
  extension/tree.cpp
  extension/watch.cpp)
polytrace_unity(_C)
target_link_libraries(_C PRIVATE polytrace "${TORCH_PYTHON_LIBRARY}")
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")

install(TARGETS _C polytrace LIBRARY DESTINATION polytrace COMPONENT python)
