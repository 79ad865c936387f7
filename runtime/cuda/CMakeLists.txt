# The CUDA plug-in, gpu-check and gpu-kit, or a message that says why they are left out.
add_executable(random-model ${PROJECT_SOURCE_DIR}/bench/gpu/kit/random_model.c)
target_link_libraries(random-model requant)
set_target_properties(random-model PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bench EXCLUDE_FROM_ALL $<NOT:$<BOOL:${REQUANT_TESTS}>>)

if(NOT REQUANT_CUDA)
  set(left_out "REQUANT_CUDA is OFF")
elseif(REQUANT_SANITIZE)
  set(left_out "sanitizers run the emulated back end instead")
else()
  find_package(CUDAToolkit 12.8 QUIET)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublas)
    set(left_out "no CUDA Toolkit of version 12.8 or later, with cuBLAS, was found")
  endif()
endif()
if(left_out)
  message(STATUS "The CUDA back end is left out: ${left_out}")
  foreach(target gpu-check gpu-kit)
    add_custom_target(${target}
      COMMAND ${CMAKE_COMMAND} -E echo "${target}: this build has no CUDA back end: ${left_out}"
      COMMAND ${CMAKE_COMMAND} -E false
      VERBATIM)
  endforeach()
  return()
endif()

# The source tells only sm_80, sm_89 and sm_90 apart, so it is compiled three times and assembled
# six. The PTX is sm_90's, which every later chip can compile.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(chips
    -gencode=arch=compute_80,code=[sm_80,sm_86]
    -gencode=arch=compute_89,code=sm_89
    -gencode=arch=compute_90,code=[sm_90,sm_100,sm_120,compute_90])
endif()
if(NOT DEFINED CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
include(sources.cmake)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)

add_library(requant_cuda OBJECT ${cuda_host_sources} ${cuda_kernel_sources})
target_compile_definitions(requant_cuda PRIVATE RQ_CUDA_NAME="cuda")
target_compile_options(requant_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${chips}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
if(REQUANT_WERROR)
  target_compile_options(requant_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()
target_link_libraries(requant_cuda PUBLIC requant CUDA::cudart_static CUDA::cublas)

add_cuda_plugin(requant-cuda requant_cuda CUDA::cudart_static CUDA::cublas)
install(TARGETS requant-cuda DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cuda)

add_executable(requant-gpu-check ${gpu_check_sources})
target_link_libraries(requant-gpu-check requant_cuda)
target_compile_options(requant-gpu-check PRIVATE -fopenmp-simd)
set_target_properties(requant-gpu-check PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 OUTPUT_NAME gpu-check
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bench EXCLUDE_FROM_ALL $<NOT:$<BOOL:${REQUANT_TESTS}>>)

find_program(COMPUTE_SANITIZER compute-sanitizer HINTS ${CUDAToolkit_BIN_DIR})
if(COMPUTE_SANITIZER)
  set(sanitizer_option --sanitizer ${COMPUTE_SANITIZER})
endif()
add_custom_target(gpu-check
  COMMAND requant-gpu-check --report ${CMAKE_BINARY_DIR}/gpu-check.json ${sanitizer_option}
  USES_TERMINAL VERBATIM)

add_custom_target(gpu-kit
  COMMAND ${PROJECT_SOURCE_DIR}/bench/gpu/kit/pack.sh ${CMAKE_BINARY_DIR}
    ${CMAKE_BINARY_DIR}/gpu-kit.tar.gz
  USES_TERMINAL VERBATIM)
add_dependencies(gpu-kit requant-gpu-check requant-cuda random-model ${tools})
