# Finds CAF 0.17, which ships no CMake package. Defines CAF::core and CAF::io.
# The copy in TOWPATH_OWN_CAF comes first, since it exists only where the system's was not right.
set(_caf_search "")
if(IS_DIRECTORY "${TOWPATH_OWN_CAF}")
  set(_caf_search PATHS "${TOWPATH_OWN_CAF}" PATH_SUFFIXES include lib NO_DEFAULT_PATH)
endif()
find_path(CAF_INCLUDE_DIR caf/actor_system.hpp ${_caf_search})
find_library(CAF_CORE_LIBRARY caf_core ${_caf_search})
find_library(CAF_IO_LIBRARY caf_io ${_caf_search})

if(CAF_INCLUDE_DIR)
  file(STRINGS "${CAF_INCLUDE_DIR}/caf/config.hpp" _caf_number REGEX "^#define CAF_VERSION ")
  string(REGEX MATCH "[0-9]+" _caf_number "${_caf_number}")
  math(EXPR _caf_major "${_caf_number} / 10000")
  math(EXPR _caf_minor "${_caf_number} / 100 % 100")
  math(EXPR _caf_patch "${_caf_number} % 100")
  set(CAF_VERSION "${_caf_major}.${_caf_minor}.${_caf_patch}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CAF
  REQUIRED_VARS CAF_CORE_LIBRARY CAF_IO_LIBRARY CAF_INCLUDE_DIR
  VERSION_VAR CAF_VERSION)

if(CAF_FOUND AND NOT TARGET CAF::core)
  add_library(CAF::core UNKNOWN IMPORTED)
  set_target_properties(CAF::core PROPERTIES
    IMPORTED_LOCATION "${CAF_CORE_LIBRARY}"
    INTERFACE_INCLUDE_DIRECTORIES "${CAF_INCLUDE_DIR}")
  add_library(CAF::io UNKNOWN IMPORTED)
  set_target_properties(CAF::io PROPERTIES
    IMPORTED_LOCATION "${CAF_IO_LIBRARY}"
    INTERFACE_LINK_LIBRARIES CAF::core)
endif()
