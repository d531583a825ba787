add_library(towpath_messages INTERFACE)
target_link_libraries(towpath_messages INTERFACE towpath::core CAF::core)
towpath_expose_layer(messages INTERFACE credit.hpp credit_pool_actor.hpp purge.hpp signatures.hpp
                     frame.hpp pull.hpp transfer_report.hpp
                     expert_host_actor.hpp expert_stats.hpp traffic_stats.hpp)
