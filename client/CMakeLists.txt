towpath_add_layer(client
  SOURCES backends.cpp client_setup.cpp control_proxy.cpp experts.cpp kv_actors.cpp kv_cache.cpp
          kv_worker.cpp node_admin.cpp relay.cpp relay_types.cpp spawn_relay.cpp
  API backends.hpp experts.hpp kv_actors.hpp kv_cache.hpp kv_lease.hpp kv_worker.hpp node_admin.hpp
      operation.hpp relay.hpp remote_node.hpp spawn_relay.hpp
  USES towpath::node)
