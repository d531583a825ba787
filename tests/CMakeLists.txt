# It has the GPU's double as its own source, so that TSan compiles no more of the simulator.
set(double ${PROJECT_SOURCE_DIR}/simulator/simulated_gpu.cpp)
set_source_files_properties(${double} PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off")
add_library(test_support STATIC support/gpus.cpp support/main.cpp support/kv_data.cpp
                                support/variant.cpp ${double})
target_include_directories(test_support PUBLIC ${PROJECT_BINARY_DIR}/include/simulator)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC towpath::kv fmt::fmt)
if(TOWPATH_PORTABLE)
  # The GPU bundle's programs have Boost.Test compiled in.
  find_package(Boost REQUIRED)
  file(CONFIGURE OUTPUT boost_test.cpp CONTENT "#include <boost/test/included/unit_test.hpp>")
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/boost_test.cpp PROPERTIES COMPILE_OPTIONS -w)
  target_sources(test_support PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/boost_test.cpp)
  target_compile_definitions(test_support PUBLIC BOOST_TEST_NO_MAIN BOOST_TEST_ALTERNATIVE_INIT_API)
  target_link_libraries(test_support PUBLIC Boost::headers)
else()
  find_package(Boost 1.74 REQUIRED COMPONENTS unit_test_framework)
  target_compile_definitions(test_support PUBLIC BOOST_TEST_DYN_LINK)
  target_link_libraries(test_support PUBLIC Boost::unit_test_framework)
endif()

# Builds NAME_tests. Each source holds one suite named after its file, which is one CTest test.
function(towpath_add_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_executable(${name}_tests ${arg_SOURCES})
  target_link_libraries(${name}_tests PRIVATE test_support ${arg_USES})
  foreach(source IN LISTS arg_SOURCES)
    cmake_path(GET source STEM suite)
    add_test(NAME ${name}/${suite} COMMAND ${name}_tests --run_test=${suite})
  endforeach()
endfunction()

towpath_add_tests(core
  SOURCES core/backend_registry_test.cpp core/copy_test.cpp core/text_test.cpp)
towpath_add_tests(shm
  SOURCES transports/frame_pipe_test.cpp)
towpath_add_tests(mover
  SOURCES transports/mover_test.cpp)
towpath_add_tests(actors
  SOURCES actors/actor_mailbox_test.cpp
          actors/credit_ledger_test.cpp actors/runtime_test.cpp
  USES towpath::simulator)
towpath_add_tests(kv
  SOURCES kv/directory_test.cpp kv/disk_test.cpp kv/figures_test.cpp kv/keys_test.cpp
          kv/leader_test.cpp kv/policy_test.cpp kv/protocol_test.cpp kv/s3_settings_test.cpp
          kv/sizing_test.cpp kv/tenants_test.cpp kv/tiers_test.cpp)
towpath_add_tests(experts
  SOURCES experts/activation_test.cpp
          experts/host_test.cpp experts/kernel_test.cpp experts/placement_test.cpp
  USES towpath::testing)
towpath_add_tests(node
  SOURCES node/cluster_test.cpp node/control_test.cpp node/membership_test.cpp node/node_test.cpp
  USES towpath::client)
towpath_add_tests(client
  SOURCES client/actors_test.cpp client/kv_cache_test.cpp client/kv_groups_test.cpp client/kv_worker_test.cpp
          client/own_tier_test.cpp
  USES towpath::client towpath::testing)
add_executable(credit_peer client/credit_peer.cpp)
target_link_libraries(credit_peer PRIVATE towpath::client)
add_dependencies(client_tests credit_peer)
towpath_add_tests(simulator
  SOURCES simulator/placement_test.cpp simulator/simulated_cluster_test.cpp
          simulator/simulation_test.cpp
  USES towpath::simulator)
set_source_files_properties(simulator/placement_test.cpp PROPERTIES
  COMPILE_DEFINITIONS TOWPATH_TRACES="${PROJECT_SOURCE_DIR}/../shared/traces")
# These start no actor system, so that TSan can run them.
add_executable(client_thread_tests client/kv_threads_test.cpp client/router_threads_test.cpp
                                   client/slots_threads_test.cpp)
target_link_libraries(client_thread_tests PRIVATE test_support towpath::client)
foreach(suite kv router slots)
  add_test(NAME threads/${suite} COMMAND client_thread_tests -t ${suite}_threads_test)
endforeach()

add_executable(cluster_scenario simulator/cluster_scenario.cpp)
target_link_libraries(cluster_scenario PRIVATE towpath::simulator fmt::fmt)
if(TOWPATH_SANITIZE)
  add_test(NAME simulator/cluster_scenario COMMAND cluster_scenario 20s)
else()
  add_test(NAME simulator/cluster_scenario COMMAND cluster_scenario 2m)
endif()

# Builds the scenario with one bug planted in a copy of a source file, and expects it to be found.
# The program's own object takes the place of the library's.
function(towpath_plant_bug name source right wrong finding)
  file(READ ${PROJECT_SOURCE_DIR}/${source} text)
  string(REPLACE "${right}" "${wrong}" mutant "${text}")
  if(mutant STREQUAL text)
    message(FATAL_ERROR "${source} no longer has the line for the bug ${name}: ${right}")
  endif()
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  file(CONFIGURE OUTPUT ${copy} CONTENT "@mutant@" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${source})
  add_executable(${name} ${copy} $<TARGET_OBJECTS:cluster_scenario>)
  target_include_directories(${name} SYSTEM PRIVATE ${ROBIN_MAP_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE towpath::simulator fmt::fmt)
  add_test(NAME simulator/${name} COMMAND ${name} 5m)
  set_tests_properties(simulator/${name} PROPERTIES PASS_REGULAR_EXPRESSION "seed [0-9]+: ${finding}")
endfunction()

if(NOT TOWPATH_SANITIZE)
  # A client that goes on counting after a holder has failed.
  towpath_plant_bug(bug_in_failover kv/client/cluster_session.cpp
    "if (has_gap) {" "if (has_gap && each.run.holder == 0) {" "right bytes or none")
  # A directory that does not hand its entries to their new shard when the members change.
  towpath_plant_bug(bug_in_directory kv/directory/directory_announcements.cpp
    "if (!is_known[at])" "if (!is_known[at] && former_shards_[0].empty())" "the cluster converges")
  # A directory that waits for a silent member for as long as the call allows.
  towpath_plant_bug(bug_in_isolation kv/directory/directory.cpp
    "std::min<duration>(answer_timeout," "std::max<duration>(answer_timeout," "harm stays local")
  # A purge that leaves the slow tiers out, and reports success.
  towpath_plant_bug(bug_in_purge kv/leader/purges.cpp
    "tier.purge(records)" "0" "reports are true")
  # A flush that says nothing of the blocks that were evicted before they were written.
  towpath_plant_bug(bug_in_flush kv/leader/flush_accounts.cpp
    "news[at].blocks != 0" "false" "reports are true")
endif()

# These run once for each way to carry bytes.
add_executable(transport_tests transports/transport_test.cpp)
target_link_libraries(transport_tests PRIVATE test_support)
add_executable(relay_tests client/relay_test.cpp client/relay_actor_test.cpp
                           client/relay_faults_test.cpp client/relay_paths_test.cpp
                           client/relay_slots_test.cpp)
target_link_libraries(relay_tests PRIVATE test_support towpath::client)
add_executable(relay_peer client/relay_peer.cpp)
target_link_libraries(relay_peer PRIVATE test_support towpath::client)
add_dependencies(relay_tests relay_peer)
foreach(variant shm tcp tls ipv6)
  add_test(NAME transport/${variant} COMMAND transport_tests -- ${variant})
  add_test(NAME relay/${variant} COMMAND relay_tests -- ${variant})
endforeach()
add_executable(remote_tests client/cluster_kv_test.cpp client/expert_actor_test.cpp
                            client/experts_test.cpp)
target_link_libraries(remote_tests PRIVATE test_support towpath::client towpath::testing)
foreach(variant shm tcp tls)
  add_test(NAME remote/${variant} COMMAND remote_tests -- ${variant})
endforeach()
add_executable(gpu_tests gpu/gpu_copy_test.cpp gpu/gpu_experts_test.cpp gpu/gpu_kv_test.cpp
                         gpu/gpu_path_test.cpp gpu/gpu_process_test.cpp gpu/gpu_relay_test.cpp)
target_link_libraries(gpu_tests PRIVATE test_support towpath::client towpath::testing)
target_sources(gpu_tests PRIVATE gpu/gpu_arena_test.cpp gpu/gpu_bus_test.cpp
  ../cli/bench/gpu_interference.cpp ../cli/bench/measure.cpp ../cli/output.cpp ../cli/progress.cpp)
target_include_directories(gpu_tests PRIVATE ${PROJECT_BINARY_DIR}/include/cli)
add_executable(gpu_peer gpu/gpu_peer.cpp)
target_link_libraries(gpu_peer PRIVATE test_support towpath::client)
add_dependencies(gpu_tests gpu_peer)
foreach(suite arena bus copy experts kv path process)
  add_test(NAME gpu/${suite} COMMAND gpu_tests -t gpu_${suite}_test)
endforeach()
foreach(variant cuda nccl shm tcp)
  add_test(NAME gpu/relay/${variant} COMMAND gpu_tests -t gpu_relay_test -- ${variant})
endforeach()
foreach(variant cuda nccl)
  add_test(NAME transport/${variant} COMMAND transport_tests -- ${variant})
endforeach()
# The presets hide any GPU, so this only says that it has not run.
add_test(NAME gpu/real COMMAND gpu_tests)
set_tests_properties(gpu/real PROPERTIES ENVIRONMENT TOWPATH_TEST_GPU=1 SKIP_RETURN_CODE 77)
if(TOWPATH_CUDA)
  add_test(NAME cuda/stack_frame_gate
    COMMAND ${CMAKE_COMMAND} -DIMAGE=stack_frame.fatbin -DSTRICT=ON
            -P ${PROJECT_SOURCE_DIR}/cmake/compile_kernels.cmake -- ${CUDAToolkit_NVCC_EXECUTABLE}
            ${kernel_flags} ${oldest} ${CMAKE_CURRENT_SOURCE_DIR}/gpu/stack_frame.cu)
  set_tests_properties(cuda/stack_frame_gate PROPERTIES
    PASS_REGULAR_EXPRESSION "CMake Error.*spills has a stack frame of 64 bytes on sm_")
  add_executable(cuda_tests gpu/cuda_libraries_test.cpp)
  target_link_libraries(cuda_tests PRIVATE test_support ${CMAKE_DL_LIBS})
  target_include_directories(cuda_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(cuda_tests PRIVATE TOWPATH_CUDA_STUB="${CUDA_cuda_driver_LIBRARY}")
  file(GLOB cufile CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/build/cufile/targets/*/lib)
  foreach(library driver nccl cublas cufile)
    add_test(NAME cuda/${library} COMMAND cuda_tests -t cuda_libraries_test/${library}_*)
    set_tests_properties(cuda/${library} PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED
      ENVIRONMENT_MODIFICATION "LD_LIBRARY_PATH=path_list_append:${cufile}")
  endforeach()
endif()
add_test(NAME relay/staged COMMAND relay_tests -- staged)
set_tests_properties(transport/ipv6 relay/ipv6 PROPERTIES SKIP_RETURN_CODE 77)

add_executable(kv_peer cli/kv_peer.cpp)
target_link_libraries(kv_peer PRIVATE test_support towpath::client)
if(NOT TOWPATH_PORTABLE)
  add_library(transport_plugin MODULE cli/transport_plugin.cpp)
  target_link_libraries(transport_plugin PRIVATE towpath::transports)
endif()

# A sanitizer has its own allocator, and ends the process when that fails.
if(NOT TOWPATH_SANITIZE AND NOT TOWPATH_PORTABLE)
  add_executable(short_user exhaustion/short_user.cpp)
  target_link_libraries(short_user PRIVATE test_support towpath::client towpath::testing)
  add_library(failing_calls MODULE exhaustion/failing_calls.cpp)
  target_link_libraries(failing_calls PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(failing_calls PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

# The tests of real processes are in Python.
set(TOWPATH_PYTHON "${PROJECT_SOURCE_DIR}/build/venv/bin/python" CACHE STRING "A Python with pytest")
file(GLOB process_tests CONFIGURE_DEPENDS cli/test_*.py package/test_*.py)
if(NOT TOWPATH_SANITIZE)
  # gRPC's threads stay in a process, so its tests have one of their own.
  list(APPEND process_tests ${CMAKE_CURRENT_SOURCE_DIR}/python
                            ${CMAKE_CURRENT_SOURCE_DIR}/expert_kit
                            ${CMAKE_CURRENT_SOURCE_DIR}/exhaustion
                            ${CMAKE_CURRENT_SOURCE_DIR}/deploy)
endif()
foreach(source IN LISTS process_tests)
  file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${source})
  add_test(NAME ${name} COMMAND ${TOWPATH_PYTHON} -m pytest ${source}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "TOWPATH_BUILD=${PROJECT_BINARY_DIR};TOWPATH_SANITIZE=${TOWPATH_SANITIZE}")
endforeach()

if(NOT TOWPATH_SANITIZE)
  # It times how soon a cluster notices a fault, and installs the package twice.
  set_tests_properties(python PROPERTIES PROCESSORS 2 TIMEOUT 1500)
endif()

if(TOWPATH_CUDA AND NOT TOWPATH_PORTABLE)
  add_subdirectory(stand_ins/cuda)
endif()
add_subdirectory(rdma)

# A fuzzer has the sources that it needs as its own, so that it compiles no actor. Only Clang links it.
function(towpath_add_fuzzer name)
  set(sources ${ARGN} core/checksum.cpp core/error.cpp core/text.cpp core/units.cpp kv/protocol.cpp)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
  if(NOT TOWPATH_SANITIZE MATCHES fuzzer)
    set(sources "")
  endif()
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL fuzz/${name}.cpp ${sources})
  target_include_directories(fuzz_${name} PRIVATE
    $<TARGET_PROPERTY:towpath_node,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(fuzz_${name} PRIVATE fmt::fmt xxhash::xxhash -fsanitize=fuzzer)
endfunction()

towpath_add_fuzzer(parsers
  core/copy/overlap.cpp core/dtype.cpp core/tensor_view.cpp experts/protocol.cpp
  experts/grpc/execute.cpp experts/grpc/messages.cpp
  experts/weights/floats.cpp kv/codec.cpp
  kv/directory/directory_protocol.cpp kv/leader/placement/placement_protocol.cpp
  transports/frame_stream.cpp transports/net/address.cpp
  relay/protocol.cpp transports/relay_metadata.cpp transports/shm/frame_pipe.cpp)
towpath_add_fuzzer(recovery
  actors/range_allocator.cpp kv/tiers/disk/disk_format.cpp kv/tiers/disk/block_file.cpp kv/tiers/object_format.cpp)
set(checkpoint_sources
  core/copy/overlap.cpp core/dtype.cpp core/os/cgroups.cpp core/os/mapping.cpp core/os/resources.cpp
  core/paths.cpp core/tensor_view.cpp core/text_file.cpp
  experts/checkpoint/checkpoint.cpp experts/checkpoint/matrix_source.cpp
  experts/checkpoint/families.cpp experts/checkpoint/family_activation.cpp
  experts/checkpoint/family_layers.cpp
  experts/checkpoint/layout.cpp experts/checkpoint/model_config.cpp
  experts/checkpoint/quantisation.cpp experts/checkpoint/safetensors.cpp experts/weights/expert.cpp
  experts/checkpoint/gguf_blocks.cpp experts/checkpoint/gguf_header.cpp
  experts/checkpoint/gguf_model.cpp
  experts/checkpoint/stored_array.cpp experts/checkpoint/stored_floats.cpp
  experts/checkpoint/stored_formats.cpp experts/checkpoint/stored_integers.cpp
  experts/weights/floats.cpp experts/weights/packing.cpp experts/weights/source_row.cpp)
towpath_add_fuzzer(checkpoint ${checkpoint_sources})
towpath_add_fuzzer(gguf ${checkpoint_sources})

add_executable(expert_formats ${PROJECT_SOURCE_DIR}/bench/expert_formats.cpp)
target_link_libraries(expert_formats PRIVATE towpath::testing fmt::fmt)
