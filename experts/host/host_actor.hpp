#pragma once

#include <towpath/experts/host/loader.hpp>
#include <towpath/messages/expert_host_actor.hpp>
#include <towpath/transports/io_actor.hpp>

namespace towpath::detail::experts {

struct host_environment {
  hosted_model model;
  expert_map experts;
  unsigned threads = 1;
  /// The I/O actors whose channels it answers.
  std::vector<transport_actor> paths;
  /// One thread each.
  std::shared_ptr<executor> computing;
  std::shared_ptr<executor> loading;
  event_delivery delivery = event_delivery::inline_on_poller;
  std::vector<std::string> path_names{"shm"};
};

expert_host_actor spawn_host(caf::actor_system& system, host_environment environment);

} // namespace towpath::detail::experts
