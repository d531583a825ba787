towpath_add_layer(actors
  SOURCES credit_ledger.cpp credit_pool.cpp inline_unit.cpp liveness.cpp membership.cpp
          range_allocator.cpp supervisor.cpp
  API credit_pool.hpp
  USES towpath::messages)
