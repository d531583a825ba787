#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/core/time.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/transports/arena.hpp>

#include <functional>
#include <memory>

namespace towpath {

/// Receives a transport's events, one at a time. Handlers may call the transport, and never block.
class transport_events {
public:
  virtual ~transport_events() = default;
  virtual void on_opened(channel_id channel) = 0;
  virtual void on_frame(channel_id channel, frame content) = 0;

  /// The last event of every channel, opened or not. On the inviting side it comes only once the
  /// peer can no longer touch the arena.
  virtual void on_closed(channel_id channel, const error& reason) = 0;
};

struct transport_config {
  /// Whether peers can be invited.
  bool listen = false;
  /// What invited peers may transfer to and from. May be null.
  std::shared_ptr<arena> exported;
  std::size_t max_peers = 256;
  /// For shm: where to listen, and who may connect. Empty means an abstract socket.
  std::string socket_path;
  unsigned socket_mode = 0600;
};

struct invitation {
  channel_id channel{};
  channel_ticket ticket;
};

/// One data path, with its two primitives: ordered frames, and one-sided transfers. Thread-safe,
/// and free of CAF; `spawn_io_actor` makes an actor of it.
class transport {
public:
  virtual ~transport() = default;

  /// Called once, first.
  virtual void start(std::shared_ptr<transport_events> events) = 0;

  /// Drops all channels, with no events for them. None arrive after this returns.
  virtual void stop() = 0;

  virtual result<invitation> invite() = 0;

  /// Starts to open a channel, without blocking.
  virtual result<channel_id> dial(const channel_ticket& ticket) = 0;

  virtual void close(channel_id channel, const error& reason) = 0;

  /// Queues a frame. Only a request is refused for overload.
  virtual status send(channel_id channel, frame content) = 0;

  /// Moves bytes to or from the arena of the peer that invited us. Blocks until no memory is
  /// touched any more, so actors call it on an executor.
  virtual result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                           const std::function<bool()>& stopped) = 0;

  /// Delivers events on the calling thread for a moment, or until `done`, which saves a waiting
  /// caller two wake-ups.
  virtual void poll_briefly(const std::function<bool()>& /*done*/) {}
};

/// What a backend of the kind "transport" holds.
using transport_factory =
    std::function<result<std::shared_ptr<transport>>(const transport_config&)>;

/// Makes the transport that the registry selects. `name` may be empty.
result<std::shared_ptr<transport>> make_transport(const std::string& name,
                                                  const transport_config& config);

/// Runs a transfer unless its gate was stopped first. Stops at `deadline`, by the real clock.
result<transfer_report> run_transfer(transport& path, channel_id channel, transfer_request& request,
                                     time_point deadline = never);

} // namespace towpath
