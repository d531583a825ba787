include(CheckCXXSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES xxhash::xxhash)
check_cxx_symbol_exists(XXH3_64bits_update_dispatch xxh_x86dispatch.h XXHASH_HAS_DISPATCH)
if(XXHASH_HAS_DISPATCH)
  set_source_files_properties(checksum.cpp PROPERTIES COMPILE_DEFINITIONS TOWPATH_XXH_DISPATCH)
endif()

set(kernels copy/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernels copy/avx2.cpp copy/avx512.cpp)
endif()
# The kernels stay optimised in debug builds, where tests would otherwise crawl. Their loops are
# aligned because one that happens to straddle a cache line is 7% slower on Zen 3.
set(tuned -O2 -falign-loops=64)
set_source_files_properties(copy/portable.cpp PROPERTIES COMPILE_OPTIONS "${tuned}")
set_source_files_properties(copy/avx2.cpp PROPERTIES COMPILE_OPTIONS "${tuned};-mavx2")
set_source_files_properties(copy/avx512.cpp PROPERTIES COMPILE_OPTIONS "${tuned};-mavx512f")

set(gpu gpu/background.cpp gpu/copy_pieces.cpp gpu/paged_copy.cpp gpu/port.cpp gpu/range_copy.cpp
        gpu/tile_tables.cpp)
if(TOWPATH_CUDA)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  towpath_compile_kernels(gpu/cuda/kernels.cu ${image})
  set_source_files_properties(gpu/cuda/kernel_image.s PROPERTIES
    OBJECT_DEPENDS ${image} COMPILE_OPTIONS "-Wa,-I${CMAKE_CURRENT_BINARY_DIR}")
  set(cuda gpu/cuda/cublas.cpp gpu/cuda/cufile.cpp gpu/cuda/driver.cpp gpu/cuda/nccl.cpp
           gpu/cuda/platform.cpp gpu/cuda/stream.cpp)
  list(TRANSFORM TOWPATH_CUDA_HEADERS PREPEND -isystem OUTPUT_VARIABLE headers)
  set_source_files_properties(${cuda} PROPERTIES COMPILE_OPTIONS "${headers}")
  # A cuBLAS header from elsewhere on the system may belong to another version of CUDA.
  find_file(own_cublas cublasLt.h PATHS ${TOWPATH_CUDA_HEADERS} NO_DEFAULT_PATH NO_CACHE)
  if(own_cublas)
    set_source_files_properties(gpu/cuda/cublas.cpp PROPERTIES COMPILE_DEFINITIONS TOWPATH_CUBLAS)
  endif()
  list(APPEND gpu ${cuda} gpu/cuda/kernel_image.s)
else()
  list(APPEND gpu gpu/no_cuda.cpp)
  set_source_files_properties(gpu/no_cuda.cpp PROPERTIES
    COMPILE_DEFINITIONS TOWPATH_NO_CUDA="${TOWPATH_NO_CUDA}")
endif()

towpath_add_layer(core
  SOURCES backend_constraints.cpp backend_registry.cpp checksum.cpp cpu.cpp dtype.cpp error.cpp
          guarded.cpp log.cpp paths.cpp random.cpp rdma_settings.cpp request_id.cpp
          setting_values.cpp tensor_view.cpp text.cpp text_file.cpp units.cpp
          copy/byte_stream.cpp copy/copy_plan.cpp copy/packed_copy.cpp copy/strided_copy.cpp
          copy/overlap.cpp
          os/cgroups.cpp os/program.cpp
          os/event_loop.cpp os/executor.cpp os/mapping.cpp os/poller.cpp os/resources.cpp
          os/log_stream.cpp os/memory_reserve.cpp os/process_setup.cpp os/thread.cpp
          os/thread_pool.cpp
          warnings.cpp ${gpu} ${kernels}
  API backend_constraints.hpp backend_registry.hpp cpu.hpp dtype.hpp error.hpp executor.hpp
      histogram.hpp ids.hpp log_level.hpp plugin.hpp rdma_settings.hpp request_id.hpp result.hpp
      strided_copy.hpp tensor_view.hpp time.hpp
      # These are internal, and installed only because frames and pull requests are made of them.
      stop_gate.hpp wire.hpp copy/byte_stream.hpp copy/copy_kernel.hpp copy/copy_plan.hpp
      gpu/access.hpp
  USES Threads::Threads
  PRIVATE spdlog::spdlog sodium::sodium xxhash::xxhash ${CMAKE_DL_LIBS})
