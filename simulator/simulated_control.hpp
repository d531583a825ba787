#pragma once

#include <towpath/control/client_environment.hpp>
#include <towpath/simulator/simulated_network.hpp>

namespace towpath::simulator {

/// The control ports of simulated processes. Calls suffer the delays, losses and cuts of `network`.
class simulated_control : public std::enable_shared_from_this<simulated_control> {
public:
  simulated_control(simulation& run, std::shared_ptr<simulated_network> network)
      : run_(run), network_(std::move(network)) {}

  /// It replaces whoever listened there before.
  void listen(const std::string& address, process_id owner, control::handler serve);

  std::shared_ptr<control_client> make_client(process_id owner);

  /// All that a KV client or a router in `owner` needs.
  client_environment environment_of(process_id owner, std::vector<std::string> transports);

  simulated_network& network() const { return *network_; }

private:
  class client;
  struct connection;

  struct port {
    process_id owner{};
    control::handler serve;
  };

  simulation& run_;
  std::shared_ptr<simulated_network> network_;
  std::map<std::string, port> ports_;
  std::uint64_t last_number_ = 0;
};

} // namespace towpath::simulator
