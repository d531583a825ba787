include("${CMAKE_CURRENT_LIST_DIR}/pinned_source.cmake")

# Builds CAF 0.17.6 as static libraries, and installs it in `prefix`, unless it is there already.
# This happens while configuring, so that FindCAF then finds it like any other.
function(towpath_build_caf prefix)
  if(EXISTS "${prefix}/share/licenses/caf/LICENSE")
    return()
  endif()
  towpath_pinned_source(archive FILE actor-framework_0.17.6.orig.tar.gz SUITE bookworm
    SHA256 e2bf5bd243f08bb7d8adde197cfe3e6d71314ed3378fe0692f8932f4c3b3928c
    URL https://github.com/actor-framework/actor-framework/archive/0.17.6.tar.gz)
  message(NOTICE "Building CAF 0.17.6 from its source, which takes some minutes")
  set(work "${CMAKE_BINARY_DIR}/caf-build")
  set(source "${work}/actor-framework-0.17.6")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${work}")

  # Today's standard libraries no longer include these by the way.
  file(GLOB_RECURSE headers "${source}/libcaf_core/caf/*.hpp" "${source}/libcaf_io/caf/*.hpp")
  foreach(header IN LISTS headers)
    file(READ "${header}" text)
    file(WRITE "${header}" "#include <cstdint>\n#include <limits>\n${text}")
  endforeach()

  set(options -DCAF_BUILD_STATIC_ONLY=ON)
  foreach(part AUTO_LIBCPP EXAMPLES OPENCL OPENSSL PYTHON TOOLS UNIT_TESTS)
    list(APPEND options -DCAF_NO_${part}=ON)
  endforeach()
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  execute_process(OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY COMMAND
    ${CMAKE_COMMAND} -S "${source}" -B "${work}/build" -G "${CMAKE_GENERATOR}" ${options}
    -Wno-deprecated --no-warn-unused-cli -DCMAKE_POLICY_VERSION_MINIMUM=3.5
    "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
    "-DCMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}"
    "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS} -std=c++17 -O2 -DNDEBUG -w -fno-semantic-interposition"
    -DCMAKE_BUILD_TYPE=None -DCMAKE_POSITION_INDEPENDENT_CODE=ON
    "-DCMAKE_INSTALL_PREFIX=${prefix}" -DCMAKE_INSTALL_LIBDIR=lib)
  execute_process(OUTPUT_FILE "${work}/log" RESULT_VARIABLE failed COMMAND
    ${CMAKE_COMMAND} --build "${work}/build" --parallel ${cores} --target install)
  if(failed)
    message(FATAL_ERROR "CAF did not build; ${work}/log says why.")
  endif()
  foreach(part core io)
    file(RENAME "${prefix}/lib/libcaf_${part}_static.a" "${prefix}/lib/libcaf_${part}.a")
  endforeach()
  file(COPY "${source}/LICENSE" DESTINATION "${prefix}/share/licenses/caf")
endfunction()
