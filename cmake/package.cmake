# Debian packages, by `cpack`. Each plug-in has its own, so that requant needs neither CUDA nor MPI.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "requant maintainers")
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)

foreach(component TOOLS LIBRARY DEVELOPMENT MANUAL)
  set(CPACK_COMPONENT_${component}_GROUP main)
endforeach()
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME requant)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The six tools, the C library with its header, and the manual.")
# Of the three builds of OpenBLAS, this one shares requant's threads.
set(CPACK_DEBIAN_MAIN_PACKAGE_DEPENDS libopenblas0-openmp)
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "requant-cuda, requant-mpi")

set(CPACK_DEBIAN_CUDA_DESCRIPTION
  "The plug-in for NVIDIA GPUs. It needs NVIDIA's driver, and cuBLAS from the CUDA Toolkit.")
set(CPACK_DEBIAN_MPI_DESCRIPTION "The plug-in that spreads the work over the ranks of mpirun.")
foreach(plugin CUDA MPI)
  set(CPACK_DEBIAN_${plugin}_PACKAGE_DEPENDS "requant (= ${PROJECT_VERSION})")
endforeach()

include(CPack)
