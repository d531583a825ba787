# Builds the libraries of the portable wheel that conda-forge has only as shared ones, and installs
# them in CMAKE_INSTALL_PREFIX. scripts/portable.sh runs this.
cmake_minimum_required(VERSION 3.25)
project(towpath_libraries LANGUAGES C CXX)

include(ExternalProject)
include(../../cmake/pinned_caf.cmake)

set(prefix ${CMAKE_INSTALL_PREFIX})
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
set(common
  -DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE} -DCMAKE_INSTALL_PREFIX=${prefix}
  -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_BUILD_TYPE=Release -DCMAKE_POSITION_INDEPENDENT_CODE=ON)

# Usage: library(NAME FILE SHA256 LICENSE_FILE [arguments of ExternalProject_Add...])
function(library name file hash license)
  towpath_pinned_source(archive FILE ${file} SUITE trixie SHA256 ${hash})
  ExternalProject_Add(${name} URL ${archive} URL_HASH SHA256=${hash} DOWNLOAD_EXTRACT_TIMESTAMP ON
                      USES_TERMINAL_BUILD ON LOG_CONFIGURE ON LOG_BUILD ON LOG_INSTALL ON
                      LOG_OUTPUT_ON_FAILURE ON ${ARGN})
  ExternalProject_Add_Step(${name} license DEPENDEES install COMMAND
    install -Dm644 <SOURCE_DIR>/${license} ${prefix}/share/licenses/${name}/LICENSE)
endfunction()

towpath_build_caf(${prefix})

# conda-forge keeps the licences of the other libraries in its cache, and not in the environment.
foreach(name cli11 libabseil-static libboost-headers libopenssl-static nlohmann_json tomlplusplus
             tsl_robin_map zlib)
  file(GLOB record ${TOWPATH_TOOLCHAIN}/conda/conda-meta/${name}-[0-9]*.json)
  file(READ ${record} record)
  string(JSON cached GET "${record}" extracted_package_dir)
  if(NOT EXISTS ${prefix}/share/licenses/${name})
    file(COPY ${cached}/info/licenses/ DESTINATION ${prefix}/share/licenses/${name})
  endif()
endforeach()

library(fmt fmtlib_10.1.1+ds1.orig.tar.gz
  7000f214d2628f04174822f8048c573f1608194408d7931121595a03f1c18a17 LICENSE.rst
  CMAKE_ARGS ${common} -DFMT_DOC=OFF -DFMT_TEST=OFF)

library(spdlog spdlog_1.15.2+ds.orig.tar.xz
  47c34d1efd947b6b81fe514dc772a8fb7c3a781050f7b19c09099575c16f6d5f LICENSE
  DEPENDS fmt CMAKE_ARGS ${common} -DSPDLOG_FMT_EXTERNAL=ON -DSPDLOG_BUILD_EXAMPLE=OFF)

library(pugixml pugixml_1.14.orig.tar.gz
  610f98375424b5614754a6f34a491adbddaaec074e9044577d965160ec103d2e LICENSE.md
  CMAKE_ARGS ${common})

library(prometheus-cpp prometheus-cpp_1.0.2.orig.tar.gz
  65838fed64c4667140a574b78eb9f5c995bab80d575b082c9c677c6795c3c607 LICENSE
  CMAKE_ARGS ${common} -DENABLE_PULL=OFF -DENABLE_PUSH=OFF -DENABLE_TESTING=OFF)

# DISPATCH picks the vector code at run time.
library(xxhash xxhash_0.8.3.orig.tar.gz
  aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80 LICENSE
  SOURCE_SUBDIR cmake_unofficial
  CMAKE_ARGS ${common} -DDISPATCH=ON -DBUILD_SHARED_LIBS=OFF -DXXHASH_BUILD_XXHSUM=OFF)

library(libsodium libsodium_1.0.18.orig.tar.gz
  d59323c6b712a1519a5daf710b68f5e7fde57040845ffec53850911f10a5d4f4 LICENSE
  BUILD_IN_SOURCE ON
  CONFIGURE_COMMAND autoreconf --install
  COMMAND ./configure CC=${CMAKE_C_COMPILER} --prefix=${prefix} --with-pic
          --disable-shared --disable-pie
  BUILD_COMMAND make -j${cores} INSTALL_COMMAND make install)

library(liburing liburing_2.9.orig.tar.gz
  57e9b36e4ac1e46b8e0351dfb1694dc59638fc25e384b4ba36d87b800b16db1a LICENSE
  BUILD_IN_SOURCE ON
  CONFIGURE_COMMAND ./configure --cc=${CMAKE_C_COMPILER} --cxx=${CMAKE_CXX_COMPILER}
                    --prefix=${prefix} --use-libc
  BUILD_COMMAND make -C src ENABLE_SHARED=0 "CFLAGS=-O2 -fPIC"
  INSTALL_COMMAND make -C src install ENABLE_SHARED=0 includedir=${prefix}/include
                  libdevdir=${prefix}/lib)

# libcurl and gRPC are loaded on first use, as in any build. Each has a name that no other copy has,
# holds all that it needs, and calls only its own functions.
set(alone "-Wl,--exclude-libs,ALL -Wl,-Bsymbolic -Wl,--gc-sections -s")

# It has no certificates of its own: transports/net/curl.cpp finds the system's.
library(curl curl_8.14.1.orig.tar.gz
  6766ada7101d292b42b8b15681120acd68effa4a9660935853cf6d61f0d984d4 COPYING
  CMAKE_ARGS ${common} "-DCMAKE_SHARED_LINKER_FLAGS=${alone}" -DLIBCURL_OUTPUT_NAME=libcurl-towpath
             -DCURL_LIBCURL_SOVERSION=OFF -DHTTP_ONLY=ON -DCURL_USE_OPENSSL=ON
             -DCURL_DISABLE_OPENSSL_AUTO_LOAD_CONFIG=ON -DCURL_CA_BUNDLE=none -DCURL_CA_PATH=none
             -DCURL_USE_PKGCONFIG=OFF -DCURL_USE_LIBPSL=OFF -DCURL_USE_LIBSSH2=OFF -DCURL_ZLIB=OFF
             -DCURL_BROTLI=OFF -DCURL_ZSTD=OFF -DUSE_NGHTTP2=OFF -DUSE_LIBIDN2=OFF
             -DBUILD_CURL_EXE=OFF -DBUILD_EXAMPLES=OFF -DBUILD_TESTING=OFF -DBUILD_LIBCURL_DOCS=OFF
             -DBUILD_MISC_DOCS=OFF -DCMAKE_UNITY_BUILD=ON)

library(protozero protozero_1.8.1.orig.tar.gz
  6c7a896f1dc08435e8cd4f3780ff688cd0bfce6890599b755f6f3cb36398dc25 LICENSE.md
  CONFIGURE_COMMAND "" BUILD_COMMAND ""
  INSTALL_COMMAND ${CMAKE_COMMAND} -E copy_directory <SOURCE_DIR>/include ${prefix}/include)

# It takes longer than all the others, so it is built only by name.
library(grpc grpc_1.51.1.orig.tar.gz
  b55696fb249669744de3e71acc54a9382bea0dce7cd5ba379b356b12b82d4229 LICENSE
  EXCLUDE_FROM_ALL ON BUILD_ALWAYS ON DEPENDS protozero
  CONFIGURE_COMMAND ${CMAKE_COMMAND} -G Ninja -S ${CMAKE_CURRENT_SOURCE_DIR}/../grpc ${common}
                    -DGRPC_SOURCE=<SOURCE_DIR> "-DCMAKE_SHARED_LINKER_FLAGS=-Wl,-Bsymbolic -s"
  BUILD_COMMAND ${CMAKE_COMMAND} --build . --parallel ${cores}
  INSTALL_COMMAND ${CMAKE_COMMAND} --install .)
