# The stand-in for libibverbs has a folder of its own, so that only the tests that name it find it.
set(stand_in ${PROJECT_BINARY_DIR}/stand_ins/verbs)
add_library(verbs_stand_in SHARED ../stand_ins/verbs/cards.cpp ../stand_ins/verbs/queues.cpp
                                  ../stand_ins/verbs/wire.cpp)
set_target_properties(verbs_stand_in PROPERTIES OUTPUT_NAME ibverbs SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${stand_in} CXX_VISIBILITY_PRESET default)
target_include_directories(verbs_stand_in PRIVATE
  $<TARGET_PROPERTY:test_support,INTERFACE_INCLUDE_DIRECTORIES>)
target_include_directories(verbs_stand_in SYSTEM PRIVATE ${IBVERBS_INCLUDE_DIR})
target_link_libraries(verbs_stand_in PRIVATE Threads::Threads)

# These start no actor system, so that TSan can run them.
add_executable(rdma_tests card_spy.cpp rdma_cards_test.cpp rdma_faults_test.cpp rdma_gpu_test.cpp
                          rdma_line_test.cpp)
add_executable(rdma_client_tests rdma_clients_test.cpp)
target_link_libraries(rdma_client_tests PRIVATE towpath::client towpath::testing)
add_dependencies(rdma_client_tests relay_peer)
foreach(program rdma_tests rdma_client_tests)
  target_link_libraries(${program} PRIVATE test_support ${CMAKE_DL_LIBS})
  target_include_directories(${program} SYSTEM PRIVATE ${IBVERBS_INCLUDE_DIR})
  add_dependencies(${program} verbs_stand_in)
endforeach()

function(towpath_test_on_verbs name)
  add_test(NAME ${name} COMMAND ${ARGN} -- rdma)
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT_MODIFICATION "LD_LIBRARY_PATH=path_list_prepend:${stand_in}")
endfunction()

foreach(suite cards faults gpu line)
  towpath_test_on_verbs(verbs/${suite} rdma_tests -t rdma_${suite}_test)
endforeach()
towpath_test_on_verbs(transport/verbs transport_tests)
towpath_test_on_verbs(remote/verbs rdma_client_tests)
towpath_test_on_verbs(gpu/relay/verbs gpu_tests -t gpu_relay_test)
if(TARGET cuda_stand_in)
  # This one registers the GPU's memory as a dma-buf.
  set(folder ${PROJECT_BINARY_DIR}/stand_ins/cuda:${stand_in})
  towpath_test_on_stand_in(rdma COMMAND rdma_tests -t rdma_gpu_test -t !@double)
endif()

# The guest is emulated, and with sanitizers too slow. The relay's tests leave its links down.
if(NOT TOWPATH_SANITIZE)
  set(few experts_test/each_host*:cluster_kv_test/blocks_stored*)
  set(programs ./transport_tests "./rdma_tests -t rdma_line_test" ./rdma_client_tests
               "./remote_tests -t '${few}'" ./relay_tests)
  list(JOIN programs " -- rdma && " in_turn)
  add_test(NAME rdma COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/../with-soft-roce sh -c "${in_turn} -- rdma"
           WORKING_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  set_tests_properties(rdma PROPERTIES PROCESSORS 2 TIMEOUT 1200)
endif()
