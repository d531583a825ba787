set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # The base directory lets checkouts in different places share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
      ${CCACHE_PROGRAM})
endif()

# Designated initializers leave out fields on purpose.
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wno-sign-conversion
                    -Wno-missing-field-initializers -fno-semantic-interposition)
# GCC 14 imagines vectors of 2^63 bytes where `wire_writer` grows one, and reports them at length.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 14)
  add_compile_options(-Wno-stringop-overflow)
endif()
if(TOWPATH_WERROR)
  add_compile_options(-Werror)
endif()

# packaging/toolchain.cmake sets this.
if(TOWPATH_PORTABLE)
  add_compile_definitions(TOWPATH_PORTABLE)
  add_link_options(LINKER:--gc-sections)
endif()

if(TOWPATH_SANITIZE)
  set(TOWPATH_SANITIZER_FLAGS -fsanitize=${TOWPATH_SANITIZE})
  if(TOWPATH_SANITIZE MATCHES undefined)
    # CAF's headers call members through null pointers to name types.
    list(APPEND TOWPATH_SANITIZER_FLAGS -fno-sanitize=null -fno-sanitize-recover=all)
    # On CAF's templates these two take a third of the build's time. The fuzzers keep them.
    if(NOT TOWPATH_SANITIZE MATCHES fuzzer)
      list(APPEND TOWPATH_SANITIZER_FLAGS -fno-sanitize=alignment,vptr)
    endif()
  endif()
  # With this instrumentation GCC takes the unused value of a failed `result` for one that is read.
  if(TOWPATH_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    add_compile_options(-Wno-maybe-uninitialized)
  endif()
  add_compile_options(${TOWPATH_SANITIZER_FLAGS} -fno-omit-frame-pointer)
  add_link_options(${TOWPATH_SANITIZER_FLAGS})
endif()
