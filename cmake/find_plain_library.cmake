include(FindPackageHandleStandardArgs)

# For a library that is NAME.h or libNAME.h, and libNAME, with no CMake package.
macro(towpath_find_plain_library name)
  find_path(${name}_INCLUDE_DIR NAMES ${name}.h lib${name}.h)
  find_library(${name}_LIBRARY ${name})
  find_package_handle_standard_args(${name} REQUIRED_VARS ${name}_LIBRARY ${name}_INCLUDE_DIR)
  if(${name}_FOUND AND NOT TARGET ${name}::${name})
    add_library(${name}::${name} UNKNOWN IMPORTED)
    set_target_properties(${name}::${name} PROPERTIES
      IMPORTED_LOCATION "${${name}_LIBRARY}"
      INTERFACE_INCLUDE_DIRECTORIES "${${name}_INCLUDE_DIR}")
  endif()
endmacro()
