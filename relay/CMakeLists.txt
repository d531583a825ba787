towpath_add_layer(relay
  SOURCES driver.cpp environment.cpp fetcher.cpp fetcher_links.cpp fetcher_slots.cpp
          front_actor.cpp operation_table.cpp pager.cpp pool.cpp protocol.cpp publisher.cpp
          publisher_credit.cpp publisher_grants.cpp publisher_slots.cpp relay_stage.cpp
          relay_state.cpp slot_receiver.cpp slot_sender.cpp slot_table.cpp
          submitter.cpp
  API relay_actor.hpp relay_options.hpp
  USES towpath::control)
