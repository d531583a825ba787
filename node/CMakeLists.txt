towpath_add_layer(node
  SOURCES builtin_backends.cpp config_file.cpp control_client.cpp control_port.cpp
          control_protocol.cpp control_system.cpp expert_service.cpp gateway.cpp node_actors.cpp
          node_config.cpp
          relay_stage.cpp server.cpp settings.cpp slow_tiers.cpp
  API local_node.hpp node_config.hpp relay_options.hpp
  USES towpath::kv towpath::experts
  PRIVATE CAF::io $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# Header-only, so that programs need no shared library for it.
get_target_property(toml_headers tomlplusplus::tomlplusplus INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(towpath_node SYSTEM PRIVATE ${toml_headers})
target_compile_definitions(towpath_node PRIVATE TOWPATH_VERSION="${PROJECT_VERSION}")
