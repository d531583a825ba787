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

/// The I/O that a `relay_state` asks for. Every `then` runs later, in a turn of its own.
class host {
public:
  virtual ~host() = default;

  virtual time_point time() = 0;
  virtual const std::shared_ptr<transport>& path(std::size_t index) = 0;
  virtual void post_frame(link_id link, frame content) = 0;
  virtual void close(link_id link) = 0;

  /// Runs `job` on an executor.
  virtual void run(std::function<void()> job, std::function<void()> then) = 0;

  /// A function by which a job reports before it has ended. It may be called on any thread.
  virtual std::function<void(std::function<void()> then)> make_reporter() = 0;

  /// See `pager`. Nothing waits for it, not even the relay's end.
  virtual void page_in(page_ranges wanted, std::function<void()> then) = 0;

  /// If it `may_stall`, not even a short one runs in this turn.
  virtual void pull(link_id link, std::shared_ptr<pull_request> request, bool may_stall,
                    std::function<void(status)> then) = 0;

  /// Asks a sender's control port for a ticket, and dials it on `path`. Fails with
  /// `no_capable_backend` if another path may work.
  virtual void connect(const std::string& address, control::attach request, std::size_t path,
                       duration timeout, std::function<void(result<link_id>)> then) = 0;

  /// Answers with a ticket to a new channel of `path`.
  virtual void invite(std::size_t path, control::responder respond) = 0;

  /// An owner of `memory` that sends a `release_order` when it is dropped, on any thread.
  virtual std::shared_ptr<void> make_lease(operation_id id, std::shared_ptr<void> memory) = 0;
};

} // namespace towpath::detail::relay
