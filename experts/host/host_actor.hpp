#pragma once

#include <towpath/experts/host/loader.hpp>
#include <towpath/messages/expert_host_actor.hpp>
#include <towpath/transports/io_actor.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath::msg {

/// The addresses that the host passes on to its routers: its own, and its model's other hosts'.
struct set_expert_peers {
  std::vector<std::string> addresses;
};

} // namespace towpath::msg

TOWPATH_LOCAL_MESSAGE(msg::set_expert_peers)

namespace towpath::detail::experts {

/// The expert host as its node sees it. Routers' calls reach it as frames.
using host_actor =
    expert_host_actor::extend_with<transport_user>::extend<msg::event<msg::set_expert_peers>>;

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
  /// The transport for routers on this machine, which the compute thread polls after a batch.
  std::weak_ptr<transport> local = {};
};

host_actor spawn_host(caf::actor_system& system, host_environment environment);

} // namespace towpath::detail::experts
