towpath_add_layer(control
  SOURCES control_client.cpp control_port.cpp control_protocol.cpp control_system.cpp
          node_address.cpp
  USES towpath::transports
  PRIVATE CAF::io $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
