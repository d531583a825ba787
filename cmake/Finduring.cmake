# Finds liburing. Defines uring::uring.
include("${CMAKE_CURRENT_LIST_DIR}/find_plain_library.cmake")
towpath_find_plain_library(uring)
