# Finds the core of prometheus-cpp, whose own package would bring its web server too. Defines
# prometheus::prometheus.
include("${CMAKE_CURRENT_LIST_DIR}/find_plain_library.cmake")
find_path(prometheus_INCLUDE_DIR prometheus/registry.h)
find_library(prometheus_LIBRARY prometheus-cpp-core)
towpath_find_plain_library(prometheus)
