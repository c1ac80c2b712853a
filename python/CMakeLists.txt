find_library(TORCH_PYTHON_LIBRARY torch_python PATHS "${Libtorch_LIBRARY_DIR}" "${Libtorch_ROOT}/lib"
             NO_DEFAULT_PATH NO_CACHE REQUIRED)

python_add_library(
  _C
  MODULE
  WITH_SOABI
  extension/arguments.cpp
  extension/bytecode.cpp
  extension/checks.cpp
  extension/detours.cpp
  extension/dict_assignment.cpp
  extension/engine.cpp
  extension/function_modes.cpp
  extension/interrupts.cpp
  extension/module.cpp
  extension/objects.cpp
  extension/orphans.cpp
  extension/place.cpp
  extension/policy.cpp
  extension/python_call.cpp
  extension/regions.cpp
  extension/result.cpp
  extension/size_builtins.cpp
  extension/size_disguise.cpp
  extension/snapshot_code.cpp
  extension/snapshot_objects.cpp
  extension/taps.cpp
  extension/torch_objects.cpp
  extension/torchscript.cpp
  extension/tree.cpp
  extension/watch.cpp
  extension/weight_slots.cpp
  extension/weights.cpp)
polytrace_unity(_C)
target_link_libraries(_C PRIVATE polytrace "${TORCH_PYTHON_LIBRARY}")
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")

file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH = \"${PYTHON_TORCH_VERSION}\"\n")

# The wheel's part of an install. It needs no path to libtorch, which `import torch` has loaded.
install(TARGETS _C polytrace LIBRARY DESTINATION polytrace COMPONENT python EXCLUDE_FROM_ALL)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_built_for.py" DESTINATION polytrace
        COMPONENT python EXCLUDE_FROM_ALL)
add_custom_target(wheel_contents)
add_dependencies(wheel_contents _C polytrace_cli polytrace_cli_torchscript)
if(SKBUILD)
  # A program gets no `import torch`. It looks in its own environment, then where it was built.
  # conda's libtorch is in lib, and finds its own libraries only when it is loaded from there.
  set(own_torch "../lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages/torch")
  set_target_properties(polytrace_cli_torchscript
                        PROPERTIES INSTALL_RPATH
                                   "$ORIGIN/../lib;$ORIGIN/${own_torch}/lib;${Libtorch_LIBRARY_DIR}")
  install(TARGETS polytrace_cli polytrace_cli_torchscript RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}"
          COMPONENT python EXCLUDE_FROM_ALL)
endif()
