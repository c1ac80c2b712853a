# Finds libtorch under Libtorch_ROOT or CMAKE_PREFIX_PATH, or where find_package(Torch) found it,
# and defines Libtorch::Libtorch.
# Torch's own package file is not used: for a CUDA wheel it demands the CUDA toolkit.
find_library(Libtorch_CPU_LIBRARY torch_cpu HINTS "${TORCH_INSTALL_PREFIX}/lib")

if(Libtorch_CPU_LIBRARY)
  # In a conda environment Python's torch folder holds links, and the headers lie by their targets.
  get_filename_component(Libtorch_LIBRARY_DIR "${Libtorch_CPU_LIBRARY}" REALPATH)
  get_filename_component(Libtorch_LIBRARY_DIR "${Libtorch_LIBRARY_DIR}" DIRECTORY)
  find_library(Libtorch_C10_LIBRARY c10 PATHS "${Libtorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
  find_path(Libtorch_INCLUDE_DIR ATen/ATen.h HINTS "${Libtorch_LIBRARY_DIR}/../include")
endif()

if(Libtorch_INCLUDE_DIR)
  file(GLOB Libtorch_VERSION_HEADER "${Libtorch_INCLUDE_DIR}/torch/headeronly/version.h")
  if(NOT Libtorch_VERSION_HEADER)  # releases too old to be used, read only to say so
    set(Libtorch_VERSION_HEADER "${Libtorch_INCLUDE_DIR}/torch/csrc/api/include/torch/version.h")
  endif()
  file(STRINGS "${Libtorch_VERSION_HEADER}" Libtorch_VERSION
       REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" Libtorch_VERSION "${Libtorch_VERSION}")
  list(JOIN Libtorch_VERSION . Libtorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  Libtorch
  REQUIRED_VARS Libtorch_CPU_LIBRARY Libtorch_C10_LIBRARY Libtorch_INCLUDE_DIR
  VERSION_VAR Libtorch_VERSION
  REASON_FAILURE_MESSAGE "Set Libtorch_ROOT to an unpacked libtorch or to Python's torch folder.")

if(Libtorch_FOUND AND NOT TARGET Libtorch::Libtorch)
  add_library(Libtorch::Libtorch INTERFACE IMPORTED)
  target_include_directories(
    Libtorch::Libtorch INTERFACE "${Libtorch_INCLUDE_DIR}"
                                 "${Libtorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(Libtorch::Libtorch INTERFACE "${Libtorch_LIBRARY_DIR}/libtorch_cpu.so"
                                                     "${Libtorch_C10_LIBRARY}")
  # conda's libtorch needs the newer libstdc++ that lies beside it.
  target_link_directories(Libtorch::Libtorch INTERFACE "${Libtorch_LIBRARY_DIR}")
endif()
