# Random checkpoints and batches, for the benchmarks, the simulator and the tests.
towpath_add_layer(testing
  SOURCES random_checkpoint.cpp
  USES towpath::experts
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
