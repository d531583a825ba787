add_executable(towpath
  backends.cpp bench.cpp bench/baselines.cpp bench/kv_scale.cpp bench/kv_speed.cpp
  bench/measure.cpp bench/plain_storage.cpp bench/relay_sender.cpp bench/relay_speed.cpp
  bench/cluster_stalls.cpp bench/expert_speed.cpp bench/gpu_speed.cpp bench/storage_speed.cpp
  bench/gpu_interference.cpp
  bench/process_use.cpp child_node.cpp config_check.cpp credentials.cpp experts.cpp main.cpp
  output.cpp progress.cpp purge.cpp replay.cpp
  replay/chat_workload.cpp replay/replayer.cpp replay/trace.cpp serve.cpp service_manager.cpp
  status.cpp)
target_link_libraries(towpath PRIVATE towpath::client towpath::testing fmt::fmt CLI11::CLI11
                                      nlohmann_json::nlohmann_json)
towpath_include_folder(towpath cli PRIVATE)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS TOWPATH_VERSION="${PROJECT_VERSION}")
install(TARGETS towpath COMPONENT runtime)
