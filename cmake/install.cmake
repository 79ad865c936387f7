# What `cmake --install` installs, by component. The CUDA plug-in's rule is beside its target.
install(TARGETS ${tools} COMPONENT tools)
install(TARGETS requant_shared EXPORT requant
  LIBRARY COMPONENT library NAMELINK_COMPONENT development
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(TARGET requant-mpi)
  install(TARGETS requant-mpi DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT mpi)
endif()

install(FILES include/requant.h TYPE INCLUDE COMPONENT development)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/requant)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(generated/requant-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(EXPORT requant NAMESPACE requant:: FILE requant-config.cmake
  DESTINATION ${package_dir} COMPONENT development)
install(FILES ${CMAKE_BINARY_DIR}/generated/requant-config-version.cmake
  DESTINATION ${package_dir} COMPONENT development)

# Paths in the pkg-config file start from the file itself, so that an installation can be moved.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/requant.pc.in generated/requant.pc @ONLY)
install(FILES ${CMAKE_BINARY_DIR}/generated/requant.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)
