include(CMakePackageConfigHelpers)

set(destination ${CMAKE_INSTALL_LIBDIR}/cmake/towpath)
write_basic_package_version_file(towpath-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT towpath NAMESPACE towpath:: FILE towpath-targets.cmake DESTINATION ${destination}
        COMPONENT development)
install(FILES cmake/towpath-config.cmake cmake/dependencies.cmake cmake/FindCAF.cmake
              cmake/Findsodium.cmake cmake/Finduring.cmake cmake/Findxxhash.cmake
              cmake/Findprometheus.cmake cmake/find_plain_library.cmake
              ${PROJECT_BINARY_DIR}/towpath-config-version.cmake
        DESTINATION ${destination} COMPONENT development)
if(TOWPATH_OWN_CAF)
  install(DIRECTORY ${TOWPATH_OWN_CAF}/ DESTINATION ${CMAKE_INSTALL_LIBDIR}/towpath/caf
          COMPONENT development)
endif()
