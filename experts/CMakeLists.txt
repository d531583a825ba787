set(kernels kernels/activation.cpp kernels/backends.cpp kernels/reference.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernels kernels/avx2.cpp kernels/avx512.cpp)
endif()
# What loops over weights or activations stays optimised in debug builds. The compiler may fuse no
# operations of its own accord, so that results do not depend on it.
set(arithmetic "-O3;-ffp-contract=off")
set_source_files_properties(kernels/activation.cpp kernels/reference.cpp router/batch.cpp
                            weights/floats.cpp weights/packing.cpp weights/source_row.cpp
                            checkpoint/gguf_blocks.cpp checkpoint/stored_array.cpp
                            checkpoint/stored_integers.cpp
                            PROPERTIES COMPILE_OPTIONS "${arithmetic}")
# Sanitizers take minutes over the unrolled loops, and would keep their sums out of registers.
set(unrolled "${arithmetic};-fno-sanitize=all")
set_source_files_properties(kernels/avx2.cpp PROPERTIES
  COMPILE_OPTIONS "${unrolled};-mavx2;-mfma;-mf16c")
set_source_files_properties(kernels/avx512.cpp PROPERTIES
  COMPILE_OPTIONS "${unrolled};-mavx512f;-mavx512bw;-mavx512bf16;-mavx512vnni")

towpath_add_layer(experts
  SOURCES numerics.cpp protocol.cpp trace_context.cpp
          checkpoint/checkpoint.cpp checkpoint/digest.cpp checkpoint/folder.cpp
          checkpoint/matrix_source.cpp checkpoint/quantisation.cpp checkpoint/safetensors.cpp
          checkpoint/stored_array.cpp checkpoint/stored_floats.cpp checkpoint/stored_formats.cpp
          checkpoint/stored_integers.cpp
          checkpoint/gguf_blocks.cpp checkpoint/gguf_header.cpp checkpoint/gguf_model.cpp
          checkpoint/gguf_names.cpp
          checkpoint/layout.cpp checkpoint/model_config.cpp
          checkpoint/families.cpp checkpoint/family_activation.cpp checkpoint/family_layers.cpp
          grpc/channel.cpp
          host/engine.cpp host/gpu_engine.cpp host/host_actor.cpp host/host_state.cpp
          host/loader.cpp
          placement/placer.cpp placement/plan.cpp
          router/batch.cpp router/expert_call.cpp router/gpu_batch.cpp router/host_link.cpp
          router/route_table.cpp router/router.cpp router/router_actor.cpp
          weights/expert.cpp weights/floats.cpp weights/packing.cpp weights/source_row.cpp
          ${kernels}
  API expert_hosts.hpp expert_router_actor.hpp expert_settings.hpp experts_options.hpp
  USES towpath::control
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# libgrpc itself is loaded at run time, under the name of the version whose headers these are.
if(TOWPATH_GRPC)
  find_library(GRPC_LIBRARY NAMES grpc-towpath grpc REQUIRED)
  file(REAL_PATH "${GRPC_LIBRARY}" grpc_file)
  string(REGEX MATCH "libgrpc(-towpath)?\\.so(\\.[0-9]+)?" grpc_name "${grpc_file}")
  if(NOT grpc_name)
    message(FATAL_ERROR "TOWPATH_GRPC needs gRPC as a shared library, not ${grpc_file}")
  endif()
  set(grpc_sources execute.cpp execute_client.cpp library.cpp messages.cpp port.cpp port_state.cpp
                   rpc_client.cpp rpc_server.cpp worker.cpp worker_address.cpp worker_channel.cpp)
  list(TRANSFORM grpc_sources PREPEND grpc/)
  target_sources(towpath_experts PRIVATE ${grpc_sources})
  target_include_directories(towpath_experts SYSTEM PRIVATE ${GRPC_INCLUDE_DIR}
                                                            ${PROTOZERO_INCLUDE_DIR})
  # For these alone, so that ccache shares the other files between builds with and without it.
  set_source_files_properties(grpc/channel.cpp grpc/library.cpp PROPERTIES
    COMPILE_DEFINITIONS TOWPATH_GRPC_LIBRARY="${grpc_name}")
endif()
