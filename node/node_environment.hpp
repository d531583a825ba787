#pragma once

#include <towpath/actors/event_delivery.hpp>
#include <towpath/control/client_environment.hpp>
#include <towpath/experts/checkpoint/checkpoint.hpp>
#include <towpath/node/cluster/join_target.hpp>
#include <towpath/node/cluster/purge_keeper.hpp>
#include <towpath/node/config/data_ports.hpp>
#include <towpath/node/life_cycle.hpp>
#include <towpath/node/slow_tiers.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath {

/// What a node with a control port has for reaching others, and for being reached.
struct network_identity {
  std::string listen_host;
  /// What other machines reach the control port by.
  std::string address;
  std::optional<tls_context> credentials;
  std::shared_ptr<control_client> control;
  /// Empty with no HTTP port.
  std::string http_address;
  /// Set if the HTTP port hides tenants.
  std::function<std::string(std::string_view tenant)> tenant_digest;
};

/// What a node takes from the world. The simulator replaces all of it.
struct node_environment {
  std::function<result<std::shared_ptr<transport>>(const std::string& name,
                                                   const transport_config&)>
      make_transport;
  /// As `usable_transports`.
  std::function<std::vector<std::string>(bool encrypted)> transports;
  /// For the channels between members, whatever the registry allows for data.
  transport_factory make_member_transport;
  std::function<std::shared_ptr<executor>(unsigned threads)> make_executor;
  /// For the tiers below memory, whose devices can stall while the node runs.
  std::function<std::shared_ptr<executor>(unsigned threads)> make_tier_executor;
  event_delivery delivery = event_delivery::inline_on_poller;
  incarnation id{};
  std::function<wall_time()> wall_clock;
  medium_opener open_medium;
  std::function<detail::experts::file_opener(const std::string& checkpoint)> open_checkpoint;
  purge_storage purges;
  /// Gives all addresses of a name, and blocks. It is empty where each node has one fixed name.
  name_resolver resolve;
  /// Nothing for a node with no control port, which has shm alone and joins no cluster.
  std::optional<network_identity> network;
  std::shared_ptr<life_cycle> life = std::make_shared<life_cycle>();
  std::size_t slice = kv::blocks_per_slice;

  static node_environment real();

  /// Listens on every transport but shm that works here, or on none without a `network`.
  result<std::map<std::string, std::shared_ptr<transport>>>
  listen_on_network(const node_config& config, data_service service,
                    const std::shared_ptr<arena>& exported) const;

  /// For reading the members' blocks, over those same transports. It needs a `network`.
  client_environment as_client(const node_config& config) const;
};

} // namespace towpath
