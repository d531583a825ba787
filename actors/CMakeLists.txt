towpath_add_layer(actors
  SOURCES actor_mailbox.cpp credit_ledger.cpp credit_pool.cpp inline_unit.cpp liveness.cpp
          range_allocator.cpp supervisor.cpp thread_setup.cpp weak_timer.cpp
  API credit_pool.hpp
  USES towpath::messages)
