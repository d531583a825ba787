towpath_add_layer(relay
  SOURCES fetcher.cpp operation_table.cpp pool.cpp protocol.cpp publisher.cpp relay_actor.cpp
  API relay_options.hpp
  USES towpath::control)
