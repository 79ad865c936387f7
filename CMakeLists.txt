cmake_minimum_required(VERSION 3.22)
project(requant VERSION 0.1.0 LANGUAGES C)

option(REQUANT_CUDA "Build the CUDA code where the toolkit is found" ON)
option(REQUANT_MPI "Build the plug-in for several machines where MPI is found" ON)
option(REQUANT_TESTS "Build the unit tests and benchmarks" OFF)
option(REQUANT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(REQUANT_FUZZ "Link the fuzz target with libFuzzer; needs Clang and REQUANT_TESTS" OFF)
option(REQUANT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The build tree is laid out like an installation, so plug-ins are found alike in both.
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Libraries and plug-ins, relative to the prefix")
include(GNUInstallDirs)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/${CMAKE_INSTALL_BINDIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_property(SOURCE base/plugins.c PROPERTY COMPILE_DEFINITIONS RQ_BIN_TO_LIB="${bin_to_lib}")

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBS REQUIRED IMPORTED_TARGET
  libcjson libxxhash zlib openblas libpcre2-8 libutf8proc)

include_directories(. include)
add_compile_definitions(_GNU_SOURCE RQ_VERSION="${PROJECT_VERSION}")
# Encoders must round alike on every instruction set, so each FMA is spelt out.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wvla;-ffp-contract=off;-fno-math-errno>")
add_link_options(LINKER:--as-needed)
if(REQUANT_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-Werror>)
endif()
if(REQUANT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(-O1 -g ${sanitizers})
  add_link_options(${sanitizers})
endif()
if(REQUANT_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_compile_definitions(__SANITIZE_ADDRESS__) # which only GCC defines
endif()

include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::LIBS)
check_symbol_exists(XXH3_64bits_update_dispatch xxh_x86dispatch.h RQ_HAVE_XXH_DISPATCH)
if(RQ_HAVE_XXH_DISPATCH)
  add_compile_definitions(RQ_HAVE_XXH_DISPATCH)
endif()

# The library. Files in a simd/ folder are compiled once for each instruction set.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  base/*.c quant/*.c formats/*.c runtime/*.c verify/*.c convert/*.c api/*.c)
list(TRANSFORM sources REPLACE "^.*/runtime/cuda/.*$" "")
set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "/simd/[^/]*$")
list(FILTER sources EXCLUDE REGEX "/simd/[^/]*$")

include(verify/page/embed.cmake)
add_library(requant STATIC ${sources})
set(libraries PkgConfig::LIBS OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})
target_link_libraries(requant PUBLIC ${libraries})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND simd_sources)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(vnni_flags ${avx512_flags} -mavx512vnni)
  foreach(isa avx2 avx512 vnni)
    if(isa STREQUAL vnni)
      list(FILTER simd_sources INCLUDE REGEX "/runtime/cpu/simd/")
    endif()
    add_library(requant_${isa} OBJECT ${simd_sources})
    target_compile_options(requant_${isa} PRIVATE ${${isa}_flags})
    target_link_libraries(requant_${isa} PRIVATE PkgConfig::LIBS)
    list(APPEND simd_objects $<TARGET_OBJECTS:requant_${isa}>)
  endforeach()
endif()
target_sources(requant PRIVATE ${simd_objects})

# The same objects as a shared library, which exports only the public interface.
include(cmake/exports.cmake)
set(exports ${CMAKE_BINARY_DIR}/generated/requant.map)
write_export_list(${PROJECT_SOURCE_DIR}/include/requant.h ${exports})
add_library(requant_shared SHARED $<TARGET_OBJECTS:requant> ${simd_objects})
target_link_libraries(requant_shared PRIVATE ${libraries})
target_link_options(requant_shared PRIVATE LINKER:--version-script=${exports})
set_target_properties(requant_shared PROPERTIES OUTPUT_NAME requant LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
install(TARGETS requant_shared)

# A plug-in takes no symbol from what loads it, so it has its own copy of rq_fail.
function(add_plugin name)
  add_library(${name} MODULE ${ARGN} ${PROJECT_SOURCE_DIR}/base/error.c)
  if(NOT REQUANT_SANITIZE)
    target_link_options(${name} PRIVATE LINKER:--no-undefined)
  endif()
endfunction()

# The tools: one main each, and what they share.
set(tools inspect convert verify run export)
file(GLOB cli_sources CONFIGURE_DEPENDS tools/*.c)
list(JOIN tools "|" mains)
list(FILTER cli_sources EXCLUDE REGEX "/(${mains})\\.c$")
add_library(requant_cli STATIC ${cli_sources})
target_link_libraries(requant_cli PUBLIC requant)
foreach(tool ${tools})
  add_executable(requant-${tool} tools/${tool}.c)
  target_link_libraries(requant-${tool} requant_cli)
  install(TARGETS requant-${tool})
endforeach()

if(REQUANT_MPI)
  pkg_search_module(MPI IMPORTED_TARGET ompi-c mpich)
endif()
if(REQUANT_MPI AND MPI_FOUND)
  add_plugin(requant-mpi tools/mpi/plugin.c)
  target_link_libraries(requant-mpi PRIVATE PkgConfig::MPI)
  install(TARGETS requant-mpi DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

add_subdirectory(runtime/cuda)

if(REQUANT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
