# Built only for the wheel. The package carries the program, and the libraries that a machine is
# unlikely to have.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are not ours to warn about.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
nanobind_add_module(_native NB_SUPPRESS_WARNINGS
  bindings/experts.cpp bindings/node_settings.cpp
  bindings/kv_cache.cpp bindings/kv_worker.cpp bindings/module.cpp bindings/operation.cpp
  bindings/registry.cpp bindings/relay.cpp bindings/tensor.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                       $<$<BOOL:${TOWPATH_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE towpath::client fmt::fmt)
towpath_include_folder(_native python PRIVATE)

# Unlike a run path, an RPATH also serves the bundled libraries' own dependencies.
set_target_properties(_native towpath PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
target_link_options(_native PRIVATE LINKER:--disable-new-dtags LINKER:--exclude-libs,ALL)
target_link_options(towpath PRIVATE LINKER:--disable-new-dtags)
install(TARGETS _native towpath LIBRARY DESTINATION towpath COMPONENT wheel
                                RUNTIME DESTINATION towpath COMPONENT wheel)

install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "$<TARGET_FILE:towpath>" RESOLVED_DEPENDENCIES_VAR needed)
  list(FILTER needed INCLUDE REGEX "/lib(caf_[a-z]+|spdlog|fmt|sodium|xxhash|uring|pugixml|prometheus-cpp-core)\\.so[^/]*$")
  foreach(library IN LISTS needed)
    cmake_path(GET library FILENAME name)
    file(REAL_PATH "${library}" target)
    file(INSTALL "${target}" DESTINATION "${CMAKE_INSTALL_PREFIX}/towpath/lib" RENAME "${name}")
  endforeach()
]] COMPONENT wheel)

foreach(package libcaf-dev libspdlog-dev libfmt-dev libsodium-dev libxxhash-dev liburing-dev
                libpugixml-dev prometheus-cpp-dev robin-map-dev libboost1.74-dev
                libprotozero-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION towpath/lib
          RENAME ${package}.copyright COMPONENT wheel OPTIONAL)
endforeach()
