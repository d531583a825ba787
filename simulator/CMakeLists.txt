# It runs kernels a lane at a time, and must fuse no more operations than nvcc does.
set_source_files_properties(simulated_gpu.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off")

towpath_add_layer(simulator
  SOURCES block_buffer.cpp block_history.cpp bystanders.cpp cluster_scenario.cpp expert_scenario.cpp
          expert_workload.cpp kv_scenario.cpp kv_workload.cpp relay_scenario.cpp rogue_frame.cpp
          seeds.cpp simulated_cluster.cpp simulated_control.cpp
          simulated_gpu.cpp simulated_network.cpp simulated_node.cpp simulated_process.cpp
          simulated_storage.cpp simulation.cpp durability_check.cpp
  API cluster_scenario.hpp expert_scenario.hpp kv_scenario.hpp relay_scenario.hpp seeds.hpp
      simulated_cluster.hpp simulated_node.hpp simulated_process.hpp simulation.hpp
  USES towpath::client
  PRIVATE towpath::testing)
