# What the libraries link. The installed package includes this file too.
find_package(Threads REQUIRED)
find_package(OpenSSL 3.0 REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(CAF 0.17.6 REQUIRED)
find_package(sodium REQUIRED)
find_package(xxhash REQUIRED)
