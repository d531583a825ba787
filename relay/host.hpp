#pragma once

#include <towpath/relay/orders.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/transport.hpp>

namespace towpath::detail::relay {

/// A channel of one of the relay's transports.
struct link_id {
  std::size_t path = 0;
  channel_id channel{};

  auto operator<=>(const link_id&) const = default;
};

/// The world, as the relay's logic sees it. Every `then` runs later, as a turn of the relay's
/// actor.
class host {
public:
  virtual ~host() = default;

  virtual time_point time() = 0;
  virtual transport& path(std::size_t index) = 0;
  virtual void post_frame(link_id link, frame content) = 0;

  /// Runs `job` on an executor.
  virtual void run(std::function<void()> job, std::function<void()> then) = 0;

  virtual void pull(link_id link, std::shared_ptr<pull_request> request,
                    std::function<void(status)> then) = 0;

  /// Asks a sender's control port for a ticket to one path, and dials it.
  virtual void connect(const relay_metadata& sender, std::size_t path, duration timeout,
                       std::function<void(result<link_id>)> then) = 0;

  /// An owner of `memory` that sends a `release_order` when it is dropped, on any thread.
  virtual std::shared_ptr<void> make_lease(operation_id id, std::shared_ptr<void> memory) = 0;
};

} // namespace towpath::detail::relay
