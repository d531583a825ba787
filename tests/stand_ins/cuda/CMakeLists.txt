# The stand-in for NVIDIA's driver and libraries, which call.hpp describes. It is never installed.
set(folder ${PROJECT_BINARY_DIR}/stand_ins/cuda)
add_library(cuda_stand_in SHARED
  allocations.cpp call.cpp capture.cpp copies.cpp image.cpp kernels.cpp memory.cpp sharing.cpp
  storage.cpp streams.cpp virtual_memory.cpp ${double})
set_target_properties(cuda_stand_in PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${folder}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# It runs kernels a lane at a time, and must fuse no more operations than nvcc does.
target_compile_options(cuda_stand_in PRIVATE -O2 -ffp-contract=off)
target_include_directories(cuda_stand_in PRIVATE ${PROJECT_BINARY_DIR}/include/simulator)
target_include_directories(cuda_stand_in SYSTEM PUBLIC ${TOWPATH_CUDA_HEADERS})
target_link_libraries(cuda_stand_in PRIVATE towpath::core fmt::fmt ${CMAKE_DL_LIBS})
target_link_options(cuda_stand_in PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)

# The real libraries cannot run on it, so the same file goes by their names too.
file(MAKE_DIRECTORY ${folder})
foreach(library libcublasLt.so.12 libcublasLt.so.13 libcufile.so.0 libnccl.so.2)
  file(CREATE_LINK libcuda.so.1 ${folder}/${library} SYMBOLIC)
endforeach()
# These are the places where core/ looks for their headers.
find_file(cublas_header cublasLt.h PATHS ${TOWPATH_CUDA_HEADERS} NO_DEFAULT_PATH NO_CACHE)
find_file(cufile_header cufile.h PATHS ${TOWPATH_CUDA_HEADERS} NO_CACHE)
find_file(nccl_header nccl.h PATHS ${TOWPATH_CUDA_HEADERS} NO_CACHE)
foreach(library cublas cufile nccl)
  if(${library}_header)
    target_sources(cuda_stand_in PRIVATE ${library}.cpp)
  endif()
endforeach()

# Adds a test that runs on the stand-in, or is skipped by name in a build without a library that it
# NEEDS. The line that the stand-in writes for a misuse fails it.
function(towpath_test_on_stand_in name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "NEEDS" "COMMAND")
  if(arg_NEEDS AND NOT ${arg_NEEDS}_header)
    set(arg_COMMAND sh -c "echo SKIPPED stand_in/${name}: this build has no ${arg_NEEDS} && exit 77")
  endif()
  add_test(NAME stand_in/${name} COMMAND ${arg_COMMAND} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(stand_in/${name} PROPERTIES
    ENVIRONMENT "TOWPATH_TEST_GPU=stand-in;CUDA_VISIBLE_DEVICES=0,1;TOWPATH_BUILD=${PROJECT_BINARY_DIR}"
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${folder}
    FAIL_REGULAR_EXPRESSION "CUDA misuse" SKIP_RETURN_CODE 77)
endfunction()

add_dependencies(gpu_tests cuda_stand_in)
add_dependencies(transport_tests cuda_stand_in)
towpath_test_on_stand_in(arena COMMAND gpu_tests -t gpu_arena_test -t !@double)
towpath_test_on_stand_in(bus COMMAND gpu_tests -t gpu_bus_test -t !@double)
towpath_test_on_stand_in(copy COMMAND gpu_tests -t gpu_copy_test -t !@double)
towpath_test_on_stand_in(path COMMAND gpu_tests -t gpu_path_test -t !@double)
towpath_test_on_stand_in(kv NEEDS cufile COMMAND gpu_tests -t gpu_kv_test -t !@double)
towpath_test_on_stand_in(experts NEEDS cublas COMMAND gpu_tests -t gpu_experts_test -t !@double)
foreach(variant cuda nccl shm tcp)
  string(REGEX MATCH nccl library ${variant})
  towpath_test_on_stand_in(transport/${variant} NEEDS ${library} COMMAND transport_tests -- ${variant})
  towpath_test_on_stand_in(relay/${variant} NEEDS ${library} COMMAND gpu_tests -t gpu_relay_test -t !@double -- ${variant})
endforeach()
towpath_test_on_stand_in(processes/cuda COMMAND gpu_tests -t gpu_process_test -t !@double -- cuda)
towpath_test_on_stand_in(processes/nccl NEEDS nccl COMMAND gpu_tests -t gpu_process_test -t !@double -- nccl)

set(wrong_kernels ${CMAKE_CURRENT_BINARY_DIR}/wrong_kernels.fatbin)
add_custom_command(OUTPUT ${wrong_kernels} DEPENDS tests/wrong_kernels.cu VERBATIM
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${kernel_flags} -gencode=arch=compute_90,code=sm_90
          -o ${wrong_kernels} ${CMAKE_CURRENT_SOURCE_DIR}/tests/wrong_kernels.cu)
add_executable(cuda_stand_in_tests tests/cuda_layer_test.cpp tests/memory_rules_test.cpp
                                   tests/stream_rules_test.cpp ${wrong_kernels})
set_source_files_properties(tests/stream_rules_test.cpp PROPERTIES
  COMPILE_DEFINITIONS TOWPATH_WRONG_KERNELS="${wrong_kernels}")
if(cublas_header AND cufile_header AND nccl_header)
  target_sources(cuda_stand_in_tests PRIVATE tests/library_layer_test.cpp tests/library_rules_test.cpp)
else()
  towpath_test_on_stand_in(libraries COMMAND sh -c
    "echo SKIPPED stand_in/libraries: this build lacks cuBLASLt, cuFile or NCCL && exit 77")
endif()
target_link_libraries(cuda_stand_in_tests PRIVATE test_support cuda_stand_in towpath::client)
# Each case forks before the driver starts, so TOWPATH_TEST_GPU must not start it first. The rules'
# tests misuse it on purpose.
add_test(NAME stand_in/layer COMMAND cuda_stand_in_tests -t *_layer_test)
add_test(NAME stand_in/rules COMMAND cuda_stand_in_tests -t *_rules_test)
set_tests_properties(stand_in/layer stand_in/rules PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=0,1
  ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${folder})
set_tests_properties(stand_in/layer PROPERTIES FAIL_REGULAR_EXPRESSION "CUDA misuse")
towpath_test_on_stand_in(python COMMAND ${TOWPATH_PYTHON} -m pytest ${CMAKE_CURRENT_SOURCE_DIR}/tests)
