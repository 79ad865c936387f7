# The component `manual`: pages and shell completions, which each tool prints from its options.
if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  message(STATUS "The manual pages and completions are left out: the tools print them, and this "
    "cross-build has no CMAKE_CROSSCOMPILING_EMULATOR")
  return()
endif()

macro(add_help tool form directory name)
  set(file ${CMAKE_BINARY_DIR}/generated/${form}/${name})
  file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/generated/${form})
  add_custom_command(OUTPUT ${file} COMMAND ${tool} --help-as ${form} > ${file} DEPENDS ${tool})
  install(FILES ${file} DESTINATION ${directory} COMPONENT manual)
  list(APPEND help_files ${file})
endmacro()

set(REQUANT_ZSH_DIR ${CMAKE_INSTALL_DATADIR}/zsh/site-functions CACHE STRING "zsh's completions")
foreach(tool ${tools})
  add_help(${tool} man ${CMAKE_INSTALL_MANDIR}/man1 ${tool}.1)
  add_help(${tool} bash ${CMAKE_INSTALL_DATADIR}/bash-completion/completions ${tool})
  add_help(${tool} zsh ${REQUANT_ZSH_DIR} _${tool})
  add_help(${tool} fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d ${tool}.fish)
endforeach()
add_custom_target(manual ALL DEPENDS ${help_files})

install(FILES README.md CHANGELOG.md TYPE DOC COMPONENT manual)
install(DIRECTORY docs TYPE DOC COMPONENT manual)
