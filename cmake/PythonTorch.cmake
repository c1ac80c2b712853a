# The extension belongs to the PyTorch of the interpreter that it is built for. Points
# Libtorch_ROOT at it and sets PYTHON_TORCH_VERSION.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE Libtorch_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT Libtorch_ROOT)
  message(
    FATAL_ERROR
      "polytrace is compiled for the PyTorch that it will run with, and this build sees none.\n"
      "Install PyTorch first, and turn off build isolation, which hides it:\n"
      "  pip install torch scikit-build-core\n"
      "  pip install --no-build-isolation PATH_OR_URL_OF_POLYTRACE\n"
      "The interpreter was ${Python_EXECUTABLE}")
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import runpy, sys; print(runpy.run_path(sys.argv[1])['__version__'])"
          "${Libtorch_ROOT}/version.py"
  OUTPUT_VARIABLE PYTHON_TORCH_VERSION
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${Libtorch_ROOT}/version.py")

# The build folder may last have served another interpreter.
foreach(found IN ITEMS CPU_LIBRARY C10_LIBRARY INCLUDE_DIR)
  unset(Libtorch_${found} CACHE)
endforeach()
