# What `cmake --install` gives: the library, its headers, the CLI and find_package(polytrace).
include(CMakePackageConfigHelpers)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/polytrace")

install(TARGETS polytrace EXPORT polytrace INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS polytrace_cli polytrace_cli_torchscript)
install(DIRECTORY include/polytrace TYPE INCLUDE)
install(EXPORT polytrace NAMESPACE polytrace:: FILE polytraceTargets.cmake
        DESTINATION "${package_folder}")

configure_file(cmake/polytraceConfig.cmake.in polytraceConfig.cmake @ONLY)
write_basic_package_version_file(polytraceConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/polytraceConfig.cmake"
              "${PROJECT_BINARY_DIR}/polytraceConfigVersion.cmake" cmake/FindLibtorch.cmake
        DESTINATION "${package_folder}")
