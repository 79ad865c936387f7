# The sources that nvcc's build and the emulator's build share.
file(GLOB cuda_host_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*.cu)
file(GLOB gpu_check_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/bench/gpu/*.cpp)

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
# The C structs are filled in as C does it, with zeros for what is not named.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
add_compile_definitions($<$<COMPILE_LANGUAGE:CXX>:restrict=__restrict>) # for the C headers
if(REQUANT_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

# Links an object library of the back end into a plug-in that exports one symbol.
function(add_cuda_plugin name objects)
  add_plugin(${name} $<TARGET_OBJECTS:${objects}>)
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map)
endfunction()
