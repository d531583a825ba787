# This is also a project of its own, which builds against an installed Towpath:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(towpath_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(towpath REQUIRED)
endif()
find_package(Boost REQUIRED COMPONENTS unit_test_framework)
enable_testing()

add_executable(kv_client kv_client.cpp)
target_link_libraries(kv_client PRIVATE towpath::client)

add_executable(relay_stages relay_stages.cpp)
target_link_libraries(relay_stages PRIVATE towpath::client)

add_executable(relay_pipeline relay_pipeline.cpp)
target_link_libraries(relay_pipeline PRIVATE towpath::client)

add_executable(own_actor_system own_actor_system.cpp)
target_link_libraries(own_actor_system PRIVATE towpath::node)

add_executable(own_tier own_tier.cpp)
target_link_libraries(own_tier PRIVATE towpath::client)
add_library(own_tier_plugin MODULE own_tier_plugin.cpp)
target_link_libraries(own_tier_plugin PRIVATE towpath::kv)

add_executable(own_transport own_transport.cpp)
target_link_libraries(own_transport PRIVATE towpath::client)

add_executable(experts_by_message experts_by_message.cpp)
target_link_libraries(experts_by_message PRIVATE towpath::node)

add_executable(cluster_worker cluster_worker.cpp)
target_link_libraries(cluster_worker PRIVATE towpath::client)

add_executable(simulated_pipeline simulated_pipeline.cpp)
target_link_libraries(simulated_pipeline PRIVATE towpath::simulator Boost::unit_test_framework)

add_executable(deterministic_test deterministic_test.cpp)
target_link_libraries(deterministic_test PRIVATE towpath::simulator Boost::unit_test_framework)

foreach(example kv_client relay_stages relay_pipeline own_actor_system own_tier own_transport
                experts_by_message cluster_worker simulated_pipeline deterministic_test)
  add_test(NAME examples/${example} COMMAND ${example})
  set_tests_properties(examples/${example} PROPERTIES
    ENVIRONMENT TOWPATH_CREDENTIALS=${CMAKE_CURRENT_BINARY_DIR}/credentials)
endforeach()
