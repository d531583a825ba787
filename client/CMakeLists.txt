towpath_add_layer(client
  SOURCES backends.cpp experts.cpp kv_cache.cpp kv_driver.cpp kv_worker.cpp node_admin.cpp
          node_dialer.cpp relay.cpp relay_types.cpp
  API backends.hpp experts.hpp kv_cache.hpp kv_lease.hpp kv_worker.hpp node_admin.hpp operation.hpp relay.hpp
  USES towpath::node)
