# The build tree is laid out like an installation, so plug-ins are found alike in both.
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Libraries and plug-ins, relative to the prefix")
include(GNUInstallDirs)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/${CMAKE_INSTALL_BINDIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_property(SOURCE base/plugins.c PROPERTY COMPILE_DEFINITIONS RQ_BIN_TO_LIB="${bin_to_lib}")

# What is installed keeps the libraries that it was built with: cuBLAS, or OpenMP's OpenBLAS.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# A plug-in takes no symbol from what loads it, so it has its own copy of rq_fail.
function(add_plugin name)
  add_library(${name} MODULE ${ARGN} ${PROJECT_SOURCE_DIR}/base/error.c)
  if(NOT REQUANT_SANITIZE)
    target_link_options(${name} PRIVATE LINKER:--no-undefined)
  endif()
endfunction()
