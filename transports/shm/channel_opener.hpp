#pragma once

#include <towpath/transports/net/ticket_table.hpp>
#include <towpath/transports/net/waiter.hpp>
#include <towpath/transports/shm/link.hpp>
#include <towpath/transports/shm/unix_socket.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath::shm {

/// Looks after channels until they are open: invitations that nobody has dialed yet, and dials that
/// await their answer. Its handshakes run on `loop`, which must be drained before it is destroyed.
/// Thread-safe.
class channel_opener {
public:
  /// A channel that has opened, or failed to.
  struct outcome {
    channel_id channel;
    result<std::shared_ptr<link>> opened;
  };

  channel_opener(transport_config config, event_loop& loop)
      : config_(std::move(config)), loop_(loop), tickets_(config_.max_peers) {}

  status listen();

  /// Removes the listener's file, lets go of the arena, and opens no more channels.
  void shut();

  result<invitation> invite();
  result<channel_id> dial(const channel_ticket& ticket);

  /// Makes `channel` fail with `reason`, if it has not opened yet.
  void cancel(channel_id channel, const error& reason);

  /// Makes room for another peer, once a channel that had opened has closed.
  void release(channel_id channel);

  /// Also says when to ask again at the latest.
  std::pair<std::vector<outcome>, time_point> take_outcomes(time_point now);

private:
  task<status> answer_dialer(unique_fd socket, const waiter& waits);
  status open_for(unique_fd& socket, const packet& hello);
  task<status> await_answer(channel_id channel, unique_fd socket);

  transport_config config_;
  event_loop& loop_;
  std::mutex mutex_;
  /// Empty unless it listens.
  std::string address_;
  std::uint64_t last_channel_ = 0;
  ticket_table tickets_;
  /// The sockets that `await_answer` owns.
  std::map<channel_id, int> dialing_;
  std::vector<outcome> outcomes_;
};

} // namespace towpath::shm
