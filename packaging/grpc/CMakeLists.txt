# Makes one shared library of gRPC's C core and all that it needs, which exports only the C API.
# Towpath's channel has no TLS and resolves names itself, so OpenSSL and c-ares are left out.
cmake_minimum_required(VERSION 3.25)
project(towpath_grpc LANGUAGES C CXX)

# conda-forge's Abseil is built for this standard, which decides its types.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(ZLIB_USE_STATIC_LIBS ON)
set(gRPC_INSTALL OFF CACHE BOOL "")
set(gRPC_BUILD_CODEGEN OFF CACHE BOOL "")
foreach(library ABSL ZLIB)
  set(gRPC_${library}_PROVIDER package CACHE STRING "")
endforeach()
foreach(library CARES PROTOBUF RE2 SSL)
  set(gRPC_${library}_PROVIDER none CACHE STRING "")
endforeach()
add_compile_definitions(GRPC_ARES=0)
add_compile_options(-w -ffunction-sections -fdata-sections)
# Where these folders are absent, gRPC downloads protocol files that the C core does not need.
foreach(folder envoy-api googleapis opencensus-proto/src xds)
  file(MAKE_DIRECTORY ${GRPC_SOURCE}/third_party/${folder})
endforeach()
add_subdirectory(${GRPC_SOURCE} grpc EXCLUDE_FROM_ALL)

file(WRITE ${CMAKE_BINARY_DIR}/empty.cpp "")
file(WRITE ${CMAKE_BINARY_DIR}/exports "{ global: grpc_*; gpr_*; local: *; };")
add_library(grpc-towpath SHARED ${CMAKE_BINARY_DIR}/empty.cpp)
target_link_libraries(grpc-towpath PRIVATE grpc_unsecure)
set_property(TARGET grpc-towpath PROPERTY LINK_LIBRARY_OVERRIDE_grpc_unsecure WHOLE_ARCHIVE)
target_link_options(grpc-towpath PRIVATE LINKER:--version-script=${CMAKE_BINARY_DIR}/exports
                                         LINKER:--gc-sections LINKER:-z,defs
                                         ${TOWPATH_NO_WEAK_REFERENCES})
install(TARGETS grpc-towpath)
install(DIRECTORY ${GRPC_SOURCE}/include/grpc TYPE INCLUDE)
