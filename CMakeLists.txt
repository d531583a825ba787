cmake_minimum_required(VERSION 3.25)
project(towpath VERSION 0.2.0 LANGUAGES CXX ASM)

option(TOWPATH_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(TOWPATH_WERROR "Treat compiler warnings as errors" OFF)
option(TOWPATH_CUDA "Build for NVIDIA GPUs, if the CUDA toolkit is found" ON)
option(TOWPATH_GRPC "Build the gRPC channel for experts" OFF)
set(TOWPATH_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

# Not every Boost has a CMake package of its own.
if(POLICY CMP0167)
  cmake_policy(SET CMP0167 OLD)
endif()

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(GNUInstallDirs)
include(compiler)
include(layers)
include(prerequisites)
include(dependencies)
include(cuda)

find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(tomlplusplus REQUIRED)

foreach(layer core messages actors transports control relay kv experts testing node client cli)
  add_subdirectory(${layer})
endforeach()

if(SKBUILD)
  add_subdirectory(python)
  return()
endif()

add_subdirectory(simulator)
include(package)

if(TOWPATH_TESTS)
  enable_testing()
  if(NOT TOWPATH_PORTABLE)
    add_subdirectory(examples)
  endif()
  add_subdirectory(tests)
endif()
