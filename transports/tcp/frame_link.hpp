#pragma once

#include <towpath/transports/frame_stream.hpp>
#include <towpath/transports/tcp/stream.hpp>

#include <memory>
#include <mutex>

namespace towpath::tcp {

/// The connection that carries a channel's frames. A sender writes straight to the socket. The
/// thread that serves `events` reads, and writes what did not fit.
class frame_link {
public:
  frame_link(std::shared_ptr<stream> connection, bool inviter, poller& events, std::uint64_t key)
      : connection_(std::move(connection)), inviter_(inviter), events_(events), key_(key) {}

  /// Has `events` report `key` whenever there is something to serve, until `stop_watching`.
  status start_watching();
  void stop_watching();

  /// Thread-safe.
  status send(const frame& content);

  /// Reads once into `buffer`, and delivers the frames that are then whole. The buffer must be
  /// larger than a TLS record, so that TLS holds nothing back. Fails when the connection has ended.
  status serve(std::span<std::byte> buffer, const std::function<void(frame)>& deliver);

private:
  status flush();

  std::shared_ptr<stream> connection_;
  bool inviter_;
  poller& events_;
  std::uint64_t key_;
  std::mutex mutex_;
  std::optional<poller::interest> watched_;
  frame_encoder outbox_;
  frame_decoder inbox_;
};

} // namespace towpath::tcp
