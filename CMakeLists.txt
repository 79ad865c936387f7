cmake_minimum_required(VERSION 3.22)
project(requant VERSION 0.1.0 LANGUAGES NONE
  DESCRIPTION "Convert, verify and run model checkpoints offline")

option(REQUANT_CUDA "Build the CUDA code where the toolkit is found" ON)
option(REQUANT_MPI "Build the plug-in for several machines where MPI is found" ON)
option(REQUANT_TESTS "Build the unit tests and benchmarks" OFF)
option(REQUANT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(REQUANT_FUZZ "Link the fuzz target with libFuzzer; needs Clang and REQUANT_TESTS" OFF)
option(REQUANT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(cmake/dependencies.cmake)
include(cmake/flags.cmake)
include(cmake/layout.cmake)

# The library. Files in a simd/ folder are compiled once for each instruction set.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  base/*.c quant/*.c model/*.c formats/*.c text/*.c runtime/*.c verify/*.c convert/*.c api/*.c)
list(TRANSFORM sources REPLACE "^.*/runtime/cuda/.*$" "")
set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "/simd/[^/]*$")
list(FILTER sources EXCLUDE REGEX "/(simd|x86)/[^/]*$")

include(cmake/simd.cmake)
include(verify/page/embed.cmake)
add_library(requant STATIC ${sources} ${simd_objects})
target_link_libraries(requant PUBLIC ${libraries})

# The same objects as a shared library, which exports only the public interface.
include(cmake/exports.cmake)
set(exports ${CMAKE_BINARY_DIR}/generated/requant.map)
write_export_list(${PROJECT_SOURCE_DIR}/include/requant.h ${exports})
add_library(requant_shared SHARED $<TARGET_OBJECTS:requant> ${simd_objects})
target_link_libraries(requant_shared PRIVATE ${libraries})
# Its helper threads outlive a dlclose.
target_link_options(requant_shared PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(requant_shared PROPERTIES OUTPUT_NAME requant EXPORT_NAME requant
  LINK_DEPENDS ${exports} VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

# The server, which is no part of the library, so that only its tool needs HTTP.
file(GLOB serve_sources CONFIGURE_DEPENDS serve/*.c)
add_library(requant_serve STATIC ${serve_sources})
target_link_libraries(requant_serve PUBLIC requant PRIVATE PkgConfig::HTTP)

# The tools: one main each, and what they share.
set(mains inspect convert verify run serve export)
file(GLOB cli_sources CONFIGURE_DEPENDS tools/*.c)
add_library(requant_cli STATIC)
target_link_libraries(requant_cli PUBLIC requant PRIVATE PkgConfig::EDITOR)
foreach(main ${mains})
  add_executable(requant-${main} tools/${main}.c)
  target_link_libraries(requant-${main} requant_cli)
  list(REMOVE_ITEM cli_sources ${PROJECT_SOURCE_DIR}/tools/${main}.c)
  list(APPEND tools requant-${main})
endforeach()
target_sources(requant_cli PRIVATE ${cli_sources})
target_link_libraries(requant-serve requant_serve)

if(REQUANT_MPI AND MPI_FOUND)
  add_plugin(requant-mpi tools/mpi/plugin.c)
  target_link_libraries(requant-mpi PRIVATE PkgConfig::MPI)
endif()
add_subdirectory(runtime/cuda)

if(REQUANT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/install.cmake)
include(cmake/manual.cmake)
include(cmake/package.cmake)
