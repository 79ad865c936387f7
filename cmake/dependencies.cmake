# Finds the compiler and the libraries, or names all that is missing and how to install it.
macro(need found name package)
  if(NOT ${found})
    list(APPEND missing_names "${name}")
    list(APPEND missing_packages ${package})
  endif()
endmacro()

macro(need_module module package)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${module} QUIET ${module})
  endif()
  need(${module}_FOUND ${module} ${package})
  list(APPEND modules ${module})
endmacro()

include(CheckLanguage)
check_language(C)
need(CMAKE_C_COMPILER "a C compiler" build-essential)
if(CMAKE_C_COMPILER)
  enable_language(C)
  find_package(OpenMP QUIET COMPONENTS C)
  need(OpenMP_C_FOUND OpenMP libomp-dev) # GCC brings its own
else()
  unset(CMAKE_C_COMPILER CACHE) # so that the next run looks again
endif()

find_package(PkgConfig QUIET)
need(PKG_CONFIG_FOUND pkg-config pkg-config)
need_module(libcjson libcjson-dev)
need_module(libxxhash libxxhash-dev)
need_module(zlib zlib1g-dev)
need_module(openblas libopenblas-openmp-dev)
need_module(libpcre2-8 libpcre2-dev)
need_module(libutf8proc libutf8proc-dev)
set(library_modules ${modules})
need_module(libedit libedit-dev)
need_module(libmicrohttpd libmicrohttpd-dev)
if(REQUANT_TESTS)
  need_module(cmocka libcmocka-dev)
endif()

if(missing_names)
  list(JOIN missing_names ", " names)
  list(JOIN missing_packages " " packages)
  message(FATAL_ERROR "Missing build dependencies: ${names}. On Debian or Ubuntu, run:\n"
    "  sudo apt-get install ${packages}\n"
    "For libraries outside the system, set CMAKE_PREFIX_PATH.")
endif()

pkg_check_modules(LIBS REQUIRED IMPORTED_TARGET ${library_modules})
pkg_check_modules(EDITOR REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(HTTP REQUIRED IMPORTED_TARGET libmicrohttpd)
set(libraries PkgConfig::LIBS OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})

if(REQUANT_MPI)
  pkg_search_module(MPI IMPORTED_TARGET ompi-c mpich)
endif()
