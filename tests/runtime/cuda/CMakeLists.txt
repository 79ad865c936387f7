# The CUDA back end's own sources, compiled for the host against the emulator. No toolkit is needed.
include(${PROJECT_SOURCE_DIR}/runtime/cuda/sources.cmake)

# To save build time: -O3 takes several times as long over the kernels, and parsing the C++ headers
# is most of the work for each other file.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(emulator_sources emulator/cuda_runtime.cpp emulator/kernel.cpp emulator/races.cpp)
set(faulty_sources emulator_faults.cpp emulator_races.cpp)
set_source_files_properties(${cuda_kernel_sources} ${emulator_sources} ${faulty_sources}
  token_logits.c PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# This shows each load and store to emulator/races.cpp. It cannot be combined with AddressSanitizer.
if(NOT REQUANT_SANITIZE)
  set_property(SOURCE ${cuda_kernel_sources} ${faulty_sources} PROPERTY COMPILE_OPTIONS
    -fsanitize=thread
    $<$<CXX_COMPILER_ID:GNU>:--param=tsan-instrument-func-entry-exit=0>
    "$<$<CXX_COMPILER_ID:Clang>:-fno-sanitize-thread-func-entry-exit;-mllvm;-tsan-instrument-memintrinsics=0>")
endif()

set_source_files_properties(${cuda_kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(emulated_cuda OBJECT ${cuda_host_sources} ${cuda_kernel_sources} ${emulator_sources})
target_include_directories(emulated_cuda PUBLIC emulator)
target_compile_definitions(emulated_cuda PRIVATE RQ_CUDA_NAME="cuda-emulated")
# Kernels read memory through vector types, as CUDA allows.
target_compile_options(emulated_cuda PUBLIC
  -fno-strict-aliasing -fno-semantic-interposition -Wno-unknown-pragmas)
target_link_libraries(emulated_cuda PUBLIC requant)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
add_cuda_plugin(requant-cuda-emulated emulated_cuda PkgConfig::LIBS)

add_executable(gpu-check-emulated ${gpu_check_sources})
add_executable(emulator_faults emulator_faults.cpp)
add_executable(emulator_races emulator_races.cpp)
add_executable(token_logits token_logits.c)
target_link_libraries(gpu-check-emulated emulated_cuda)
target_link_libraries(emulator_faults emulated_cuda)
target_link_libraries(emulator_races emulated_cuda)
target_link_libraries(token_logits requant)
