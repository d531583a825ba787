# The compilers and libraries that scripts/portable.sh installs. What they build needs nothing but
# glibc 2.28 and libgcc_s, as manylinux_2_28 allows.
cmake_path(SET toolchain NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../build/toolchain")

set(CMAKE_C_COMPILER "${toolchain}/conda/bin/x86_64-conda-linux-gnu-gcc")
set(CMAKE_CXX_COMPILER "${toolchain}/conda/bin/x86_64-conda-linux-gnu-g++")
set(CMAKE_ASM_COMPILER "${CMAKE_C_COMPILER}")
set(CMAKE_CXX_STANDARD_LIBRARIES_INIT "-static-libstdc++ -pthread -ldl -lrt")
# Weak references are not linked in unless asked for, and would be bound to an engine's libraries.
set(TOWPATH_NO_WEAK_REFERENCES LINKER:-u,__cxa_pure_virtual LINKER:-z,nodynamic-undefined-weak)

# Nothing of the build machine's own may be found.
list(PREPEND CMAKE_PREFIX_PATH "${toolchain}/libraries" "${toolchain}/conda"
                               "${toolchain}/conda/x86_64-conda-linux-gnu/sysroot/usr")
set(CMAKE_IGNORE_PREFIX_PATH /usr /usr/local /)
set(OPENSSL_USE_STATIC_LIBS ON)
set(ENV{PKG_CONFIG_LIBDIR} "${toolchain}/libraries/lib/pkgconfig")

set(TOWPATH_PORTABLE ON)
set(TOWPATH_TOOLCHAIN "${toolchain}")
set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
set(CUDAToolkit_ROOT "${toolchain}/cuda")
