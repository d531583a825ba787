#pragma once

#include <towpath/simulator/simulation.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/transport.hpp>

#include <deque>
#include <map>
#include <set>

namespace towpath::simulator {

/// Channels between simulated processes. It keeps the contract of a real transport, and injects the
/// simulation's delays, errors and losses. Transfers run through the real arena code.
class simulated_network : public std::enable_shared_from_this<simulated_network> {
public:
  explicit simulated_network(simulation& run) : run_(run) {}

  std::shared_ptr<transport> make_transport(process_id owner, const transport_config& config);

  /// The inviters' ends of all the channels that `dialer` has ever opened.
  std::vector<channel_id> channels_dialed_by(process_id dialer) const;

  /// Fails one open channel, picked by the seed, while both its ends live on.
  void break_a_channel(const error& reason);

  /// Cuts `side` off from all other processes, in place of any earlier cut. Frames wait for the
  /// cut to end, as TCP's would, and transfers across it fail.
  void partition(std::set<process_id> side);
  bool is_cut(process_id one, process_id other) const {
    return side_.contains(one) != side_.contains(other);
  }
  /// When the last cut ended. `never` while there is one.
  time_point whole_since() const { return whole_since_; }

  /// Spares a process the errors and losses that strike at random, so that any failure of its calls
  /// has another cause.
  void shelter(process_id process) { sheltered_.insert(process); }

  /// Each draws by the simulation's rates.
  bool injects_error(process_id at) { return !sheltered_.contains(at) && run_.injected_error(); }
  bool loses_message(process_id one, process_id other) {
    return !sheltered_.contains(one) && !sheltered_.contains(other) &&
           run_.chance(run_.faults().loss);
  }

  /// Sees each frame that is sent.
  std::function<void(const frame&)> on_frame;

  /// Applied to each transport that is made from now on. Tests plant bugs through it.
  std::function<std::shared_ptr<transport>(std::shared_ptr<transport>)> wrap;

private:
  class endpoint;

  struct channel_end {
    std::shared_ptr<endpoint> owner;
    bool inviter = false;
    channel_id peer{};
    std::shared_ptr<arena> remote;
    process_id peer_process{};
    bool is_reset = false;
    /// How many of the inbox's events wait for a cut to end.
    std::size_t held = 0;
    /// What has yet to reach this end, in order.
    std::deque<std::function<void(transport_events&)>> inbox;
  };

  void deliver(channel_id to, std::function<void(transport_events&)> event);
  void take_turn_later(channel_id to);
  void reset(channel_id end, const error& reason);
  void close_end(channel_id end, const error& reason);
  void let_go(channel_id end);

  simulation& run_;
  std::set<process_id> side_;
  std::set<process_id> sheltered_;
  time_point whole_since_;
  std::uint64_t last_channel_ = 0;
  std::map<channel_id, channel_end> ends_;
  std::map<std::string, channel_id> tickets_;
  std::multimap<process_id, channel_id> dialed_;
  std::vector<std::weak_ptr<tensor_view>> exposed_;
};

} // namespace towpath::simulator
