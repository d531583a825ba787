# Makes `folder` <towpath/LAYER/...> in the build's include/LAYER.
function(towpath_link_folder folder layer)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/include/${layer}/towpath")
  file(CREATE_LINK "${folder}" "${PROJECT_BINARY_DIR}/include/${layer}/towpath/${layer}" SYMBOLIC)
endfunction()

# Makes the current folder <towpath/LAYER/...> for `target` and for those that link it, and for no
# others, so that an include from a lower layer does not compile.
function(towpath_include_folder target layer scope)
  towpath_link_folder("${CMAKE_CURRENT_SOURCE_DIR}" ${layer})
  target_include_directories(${target} ${scope}
                             "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include/${layer}>")
endfunction()

# Names a layer towpath::LAYER, and installs it with the headers in ARGN, which are its public API.
function(towpath_expose_layer layer scope)
  set(target towpath_${layer})
  towpath_include_folder(${target} ${layer} ${scope})
  add_library(towpath::${layer} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${layer})
  install(TARGETS ${target} EXPORT towpath COMPONENT development
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  foreach(header IN LISTS ARGN)
    cmake_path(GET header PARENT_PATH subfolder)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/towpath/${layer}/${subfolder}
            COMPONENT development)
  endforeach()
endfunction()

# Declares the library towpath::LAYER for the current folder.
#   SOURCES  what to compile
#   API      the public headers; these alone are installed
#   USES     layers and libraries that its headers include
#   PRIVATE  those that only its sources include
function(towpath_add_layer layer)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;API;USES;PRIVATE")
  add_library(towpath_${layer} STATIC ${arg_SOURCES})
  target_compile_features(towpath_${layer} PUBLIC cxx_std_20)
  target_link_libraries(towpath_${layer} PUBLIC ${arg_USES} PRIVATE ${arg_PRIVATE} fmt::fmt)
  towpath_expose_layer(${layer} PUBLIC ${arg_API})
endfunction()
