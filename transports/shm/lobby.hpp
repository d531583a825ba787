#pragma once

#include <towpath/core/os/poller.hpp>
#include <towpath/transports/shm/link.hpp>
#include <towpath/transports/shm/unix_socket.hpp>
#include <towpath/transports/transport.hpp>

#include <map>

namespace towpath::shm {

/// The key under which a channel's socket is watched. That of its peer's process is one more.
constexpr std::uint64_t socket_key(channel_id channel) {
  return static_cast<std::uint64_t>(channel) * 2;
}

/// Holds channels until they are open: unused tickets, dials that await their welcome, and
/// strangers that have not shown a ticket yet. Not thread-safe.
class lobby {
public:
  /// A channel that has left the lobby, open or failed.
  struct departure {
    channel_id channel;
    result<std::shared_ptr<link>> opened;
  };

  lobby(transport_config config, poller& events) : config_(std::move(config)), poller_(events) {}

  status listen();

  /// Closes the listener and forgets everybody.
  void shut();

  /// `open_peers` counts the invited channels that have left the lobby.
  result<invitation> invite(std::size_t open_peers);

  result<channel_id> dial(const channel_ticket& ticket);

  /// Makes `channel` depart with `reason`, if it is here.
  void cancel(channel_id channel, const error& reason);

  /// Handles a key that the poller reported.
  void on_ready(std::uint64_t key);

  /// Applies deadlines, and returns the next one.
  time_point advance(time_point now);

  std::vector<departure> take_departures() { return std::exchange(departures_, {}); }

private:
  enum class role { invited, dialing, stranger };

  struct guest {
    role as;
    time_point deadline;
    unique_fd socket;
    std::string secret;
  };

  result<channel_id> admit(role as, unique_fd socket, std::string secret = {});
  std::size_t count(role as) const;
  void accept();
  status greet(unique_fd& socket, const packet& hello);
  void depart(channel_id channel, result<std::shared_ptr<link>> outcome);

  transport_config config_;
  poller& poller_;
  std::string address_;
  unique_fd listener_;
  time_point listen_again_ = never;
  std::uint64_t last_channel_ = 0;
  std::map<channel_id, guest> guests_;
  std::vector<departure> departures_;
};

} // namespace towpath::shm
