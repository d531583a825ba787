# Built only for the wheel. The package carries the program, and the libraries that a machine is
# unlikely to have.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are not ours to warn about.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
# The stable ABI is used only where the wheel is tagged for it.
nanobind_add_module(_native NB_SUPPRESS_WARNINGS STABLE_ABI NOMINSIZE
  bindings/experts.cpp bindings/mover_relay.cpp bindings/node_settings.cpp
  bindings/kv_cache.cpp bindings/kv_worker.cpp bindings/module.cpp bindings/operation.cpp
  bindings/arguments.cpp bindings/in_flight.cpp bindings/metadata.cpp bindings/plain_tensors.cpp
  bindings/kv_arguments.cpp bindings/kv_requests.cpp bindings/storage_hold.cpp bindings/waiting.cpp
  bindings/registry.cpp bindings/relay.cpp bindings/tensor.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                       $<$<BOOL:${TOWPATH_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE towpath::client fmt::fmt)
towpath_include_folder(_native python PRIVATE)

# PyTorch's wheels bring NCCL, cuBLAS and cuFile to these folders, beside the package.
set(search cu13 cublas cufile nccl)
list(TRANSFORM search REPLACE ".+" "$ORIGIN/../nvidia/\\0/lib")
set_target_properties(_native towpath PROPERTIES INSTALL_RPATH "$ORIGIN/lib;${search}")
install(TARGETS _native towpath LIBRARY DESTINATION towpath COMPONENT wheel
                                RUNTIME DESTINATION towpath COMPONENT wheel)

if(TOWPATH_PORTABLE)
  include(portable_libraries.cmake)
else()
  include(system_libraries.cmake)
endif()
