#pragma once

#include <towpath/control/client_environment.hpp>
#include <towpath/transports/net/peer_link.hpp>

#include <map>
#include <mutex>

namespace towpath {

/// What becomes of one attempt of a `peer_link`. Handlers run on any thread, with no lock of the
/// dialer's held, and never inside a call on the dialer.
class link_events {
public:
  virtual ~link_events() = default;

  virtual void on_ticket() = 0;
  virtual void on_opened(const std::shared_ptr<transport>& path, channel_id channel) = 0;
  virtual void on_frame(frame content) = 0;
  /// The last event, whether a channel has opened or not.
  virtual void on_closed(const error& reason) = 0;
};

/// Carries out the attempts of one client's links. They all share one transport of each kind, so a
/// peer costs no thread. Thread-safe.
class dialer : public std::enable_shared_from_this<dialer> {
public:
  /// Zero is none.
  enum class dial_id : std::uint64_t {};

  dialer(client_environment world, control::service service)
      : world_(std::move(world)), service_(service) {}

  /// With `expected`, another run of the node refuses.
  dial_id dial(const link_attempt& attempt, std::shared_ptr<link_events> events,
               incarnation expected = {});

  /// Abandons the attempt, or closes its channel. An event that is under way still arrives.
  void hang_up(dial_id id);

  /// Ends all channels and the transports' threads, so it is not for one of those. It must be
  /// called.
  void stop();

private:
  class channel_events;

  struct line {
    dial_id id{};
    std::shared_ptr<link_events> events;
    std::shared_ptr<transport> path;
    channel_id channel{};
  };

  void on_ticket(dial_id id, const std::string& name, const result<channel_ticket>& ticket);
  status open(dial_id id, const std::string& name, const channel_ticket& ticket);
  /// An empty line if it has been hung up.
  line find(dial_id id);
  line find(const transport* path, channel_id channel);
  line take(dial_id id);
  void close(dial_id id, const error& reason);

  client_environment world_;
  control::service service_;
  /// Held while a transport starts, and taken before `mutex_`.
  std::mutex starting_;
  std::map<std::string, std::shared_ptr<transport>> paths_;
  std::mutex mutex_;
  std::uint64_t last_id_ = 0;
  std::map<dial_id, line> lines_;
  std::map<std::pair<const transport*, channel_id>, dial_id> channels_;
};

} // namespace towpath
