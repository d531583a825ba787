# A wheel that is built from source carries the system's shared libraries that it was linked with.

# Unlike a run path, an RPATH also serves the bundled libraries' own dependencies.
target_link_options(_native PRIVATE LINKER:--disable-new-dtags LINKER:--exclude-libs,ALL)
target_link_options(towpath PRIVATE LINKER:--disable-new-dtags)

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
if(TOWPATH_OWN_CAF)
  install(FILES ${TOWPATH_OWN_CAF}/share/licenses/caf/LICENSE DESTINATION towpath/lib
          RENAME caf.copyright COMPONENT wheel)
endif()
