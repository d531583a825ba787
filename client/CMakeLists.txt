towpath_add_layer(client
  SOURCES backends.cpp kv_cache.cpp kv_driver.cpp node_status.cpp relay.cpp relay_types.cpp
  API backends.hpp kv_cache.hpp kv_lease.hpp node_status.hpp operation.hpp relay.hpp
  USES towpath::node)
