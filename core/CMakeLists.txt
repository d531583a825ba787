find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

set(kernels kernels/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernels kernels/avx2.cpp kernels/avx512.cpp)
endif()
# The kernels stay optimised in debug builds, where tests would otherwise crawl.
set_source_files_properties(kernels/portable.cpp PROPERTIES COMPILE_OPTIONS "-O2")
set_source_files_properties(kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-O2;-mavx2")
set_source_files_properties(kernels/avx512.cpp PROPERTIES COMPILE_OPTIONS "-O2;-mavx512f")

towpath_add_layer(core
  SOURCES backend_constraints.cpp backend_registry.cpp copy_plan.cpp cpu.cpp dtype.cpp error.cpp
          executor.cpp log.cpp mapping.cpp packed_copy.cpp poller.cpp random.cpp resources.cpp
          strided_copy.cpp tensor_view.cpp text.cpp text_file.cpp thread_pool.cpp units.cpp
          ${kernels}
  API backend_constraints.hpp backend_registry.hpp cpu.hpp dtype.hpp error.hpp executor.hpp
      ids.hpp log_level.hpp result.hpp strided_copy.hpp tensor_view.hpp time.hpp
  USES Threads::Threads
  PRIVATE spdlog::spdlog sodium::sodium)
target_include_directories(towpath_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
