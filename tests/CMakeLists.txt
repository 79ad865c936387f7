pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)

file(GLOB unit_tests CONFIGURE_DEPENDS */test_*.c)
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} requant PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# Programs through which pytest reaches parts of the library that no tool shows on their own.
file(GLOB drivers CONFIGURE_DEPENDS drivers/*.c)
foreach(source ${drivers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} requant)
endforeach()

# requant-convert, with these calls of our own code going through faults.c.
add_executable(faulty_convert ${PROJECT_SOURCE_DIR}/tools/convert.c faults.c)
target_link_libraries(faulty_convert requant_cli)
foreach(call malloc calloc realloc strdup strndup deflateInit2_
    uncompress2 pwrite fsync rename renameat2 mkdir remove rmdir)
  target_link_options(faulty_convert PRIVATE LINKER:--wrap=${call})
endforeach()

# Without libFuzzer, the fuzz target runs the inputs that it is given.
add_executable(fuzz fuzz/target.c fuzz/request.c)
target_link_libraries(fuzz requant_serve)
if(REQUANT_FUZZ)
  target_sources(fuzz PRIVATE fuzz/mutator.c)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
else()
  target_sources(fuzz PRIVATE fuzz/replay.c)
endif()

add_subdirectory(runtime/cuda)

add_executable(read_rate ${PROJECT_SOURCE_DIR}/bench/read_rate.c)
if(NOT CMAKE_CROSSCOMPILING)
  target_compile_options(read_rate PRIVATE -march=native)
endif()
target_link_libraries(read_rate OpenMP::OpenMP_C)
