towpath_add_layer(control
  SOURCES client_environment.cpp control_client.cpp control_connection.cpp control_endpoint.cpp
          control_multiplexer.cpp control_port.cpp control_scheduler.cpp control_system.cpp
          control_v1.cpp dialer.cpp node_address.cpp secure_connect.cpp
  USES towpath::transports
  PRIVATE CAF::io $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
