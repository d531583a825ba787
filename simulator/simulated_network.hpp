#pragma once

#include <towpath/simulator/simulation.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/transport.hpp>

#include <deque>
#include <map>

namespace towpath::simulator {

/// Channels between simulated processes. It keeps the contract of a real transport, and injects the
/// simulation's delays and errors. Transfers run through the real arena code.
class simulated_network : public std::enable_shared_from_this<simulated_network> {
public:
  explicit simulated_network(simulation& run) : run_(run) {}

  std::shared_ptr<transport> make_transport(process_id owner, const transport_config& config);

  /// The inviters' ends of all the channels that `dialer` has ever opened.
  std::vector<channel_id> channels_dialed_by(process_id dialer) const;

  /// Fails one open channel, picked by the seed, while both its ends live on.
  void break_a_channel(const error& reason);

  /// Applied to each transport that is made from now on. Tests plant bugs through it.
  std::function<std::shared_ptr<transport>(std::shared_ptr<transport>)> wrap;

private:
  class endpoint;

  struct channel_end {
    std::shared_ptr<endpoint> owner;
    bool inviter = false;
    channel_id peer{};
    std::shared_ptr<arena> remote;
    /// What has yet to reach this end, in order.
    std::deque<std::function<void(transport_events&)>> inbox;
  };

  void deliver(channel_id to, std::function<void(transport_events&)> event);
  void close_end(channel_id end, const error& reason);
  void let_go(channel_id end);

  simulation& run_;
  std::uint64_t last_channel_ = 0;
  std::map<channel_id, channel_end> ends_;
  std::map<std::string, channel_id> tickets_;
  std::multimap<process_id, channel_id> dialed_;
  std::vector<std::weak_ptr<tensor_view>> exposed_;
};

} // namespace towpath::simulator
