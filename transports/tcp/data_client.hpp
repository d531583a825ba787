#pragma once

#include <towpath/transports/tcp/handshake.hpp>

#include <set>

namespace towpath::tcp {

/// The dialer's end of a channel's data connections. Each transfer or pull has one to itself while
/// it runs, which is dialed if none is idle. Thread-safe.
class data_client {
public:
  /// `close_channel` is called when a write was cut short.
  data_client(channel_ticket ticket, tls_settings tls, arena_shape remote,
              std::function<void(const error&)> close_channel)
      : ticket_(std::move(ticket)), tls_(std::move(tls)), remote_(remote),
        close_channel_(std::move(close_channel)) {}

  task<result<transfer_report>> transfer(const transfer_request& request, const waiter& waits);

  /// Into a tensor on any device. The report is empty.
  task<result<transfer_report>> pull(const pull_request& request, const waiter& waits);

  /// Fails all that is under way, and all that follows.
  void shut();

private:
  task<result<std::shared_ptr<stream>>> take_connection(const waiter& waits);
  void give_back(const std::shared_ptr<stream>& connection, bool in_step);

  channel_ticket ticket_;
  tls_settings tls_;
  arena_shape remote_;
  std::function<void(const error&)> close_channel_;
  std::mutex mutex_;
  bool shut_ = false;
  std::set<std::shared_ptr<stream>> connections_;
  std::vector<std::shared_ptr<stream>> idle_;
};

} // namespace towpath::tcp
