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
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)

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
  base/*.c quant/*.c formats/*.c runtime/*.c verify/*.c convert/*.c)
list(TRANSFORM sources REPLACE "^.*/runtime/cuda/.*$" "")
set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "/simd/[^/]*$")
list(FILTER sources EXCLUDE REGEX "/simd/[^/]*$")

include(verify/page/embed.cmake)
add_library(requant STATIC ${sources})
target_link_libraries(requant PUBLIC PkgConfig::LIBS OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})
# The CUDA plug-in calls the library of the program that loads it.
target_link_options(requant INTERFACE LINKER:--export-dynamic)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND simd_sources)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  foreach(isa avx2 avx512)
    add_library(requant_${isa} OBJECT ${simd_sources})
    target_compile_options(requant_${isa} PRIVATE ${${isa}_flags})
    target_link_libraries(requant_${isa} PRIVATE PkgConfig::LIBS)
    target_sources(requant PRIVATE $<TARGET_OBJECTS:requant_${isa}>)
  endforeach()
endif()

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
endforeach()

if(REQUANT_MPI)
  pkg_search_module(MPI IMPORTED_TARGET ompi-c mpich)
endif()
if(REQUANT_MPI AND MPI_FOUND)
  add_library(requant-mpi MODULE tools/mpi/plugin.c)
  target_link_libraries(requant-mpi PkgConfig::MPI)
  set_target_properties(requant-mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
endif()

add_subdirectory(runtime/cuda)

if(REQUANT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
