# What every target is compiled and linked with.
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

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
  add_compile_options(-O1 -g1 ${sanitizers})
  add_link_options(${sanitizers})
endif()
if(REQUANT_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_compile_definitions(__SANITIZE_ADDRESS__) # which only GCC defines
endif()
