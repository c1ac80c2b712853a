# Finds libtorch under Libtorch_ROOT or CMAKE_PREFIX_PATH and defines Libtorch::Libtorch.
# Torch's own package file is not used: for a CUDA wheel it demands the CUDA toolkit.
find_path(Libtorch_INCLUDE_DIR ATen/ATen.h)
find_library(Libtorch_CPU_LIBRARY torch_cpu)
find_library(Libtorch_C10_LIBRARY c10)

if(Libtorch_INCLUDE_DIR)
  file(STRINGS "${Libtorch_INCLUDE_DIR}/torch/headeronly/version.h" version_lines
       REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
  list(JOIN version_parts . Libtorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  Libtorch
  REQUIRED_VARS Libtorch_CPU_LIBRARY Libtorch_C10_LIBRARY Libtorch_INCLUDE_DIR
  VERSION_VAR Libtorch_VERSION
  REASON_FAILURE_MESSAGE "Set Libtorch_ROOT to an unpacked libtorch or to Python's torch folder.")

if(Libtorch_FOUND AND NOT TARGET Libtorch::Libtorch)
  get_filename_component(Libtorch_LIBRARY_DIR "${Libtorch_CPU_LIBRARY}" DIRECTORY)
  add_library(Libtorch::Libtorch INTERFACE IMPORTED)
  target_include_directories(
    Libtorch::Libtorch INTERFACE "${Libtorch_INCLUDE_DIR}"
                                 "${Libtorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(Libtorch::Libtorch INTERFACE "${Libtorch_CPU_LIBRARY}"
                                                     "${Libtorch_C10_LIBRARY}")
endif()
