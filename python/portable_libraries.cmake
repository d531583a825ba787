# The portable wheel has its libraries linked in. The module exports only its entry point, so it
# neither takes an engine's fmt, spdlog, OpenSSL or libstdc++ nor offers its own.
file(CONFIGURE OUTPUT exports CONTENT "{ global: PyInit__native; local: *; };")
target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports
                                    ${TOWPATH_NO_WEAK_REFERENCES})

set(libraries ${TOWPATH_TOOLCHAIN}/libraries)
install(PROGRAMS ${libraries}/lib/libcurl-towpath.so ${GRPC_LIBRARY} DESTINATION towpath/lib
        COMPONENT wheel)
install(DIRECTORY ${libraries}/share/licenses DESTINATION towpath/lib COMPONENT wheel)
