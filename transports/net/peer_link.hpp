#pragma once

#include <towpath/core/backoff.hpp>
#include <towpath/core/result.hpp>

#include <optional>
#include <string>
#include <vector>

namespace towpath {

/// One try to open a channel: a ticket from the control port at `address`, and then a dial.
struct link_attempt {
  /// Rises with each attempt of one link.
  std::uint64_t number = 0;
  std::string address;
  std::string transport;
  /// For the control call. The link itself times the opening of the channel.
  duration timeout{};
};

/// How every client, relay and member reaches a peer. It does no I/O: its owner carries out the
/// attempts, and reports on the current one.
///
/// A round goes through the addresses, and at each through the transports. An address is given up
/// when its control port fails, and a transport when the peer does not offer it or its channel does
/// not open. After a round that failed, or the loss of an open channel, the link backs off.
class peer_link {
public:
  struct settings {
    /// The best first. Neither list is empty.
    std::vector<std::string> addresses;
    std::vector<std::string> transports;
    /// For a ticket, and then again for the channel to open.
    duration timeout = std::chrono::seconds{3};
    backoff retry{std::chrono::milliseconds{50}, std::chrono::seconds{1}};
  };

  explicit peer_link(settings wanted) : settings_(std::move(wanted)) {}

  /// Gives up on a channel that has not opened in time, and returns the attempt that is due, if
  /// any. An owner that has no use for the peer just does not call it.
  std::optional<link_attempt> advance(time_point now);
  time_point next_wakeup() const { return due_; }

  /// Whether this attempt is under way or open. The owner drops the events of any other, and closes
  /// its channel.
  bool is_current(std::uint64_t attempt) const {
    return attempt == attempts_ && stage_ != stage::waiting;
  }

  void on_ticket(time_point now);
  void on_opened();
  /// The current attempt has failed, or its open channel has closed.
  void on_failed(const error& reason, time_point now);

  /// Drops the current attempt, and starts afresh at once.
  void restart();

  /// For an open link whose better transports failed for a reason that may pass: a second link to
  /// the same address, which begins after a while and tries only those, ever more rarely. Once it
  /// has opened, it is an ordinary link and can take the place of this one.
  std::optional<peer_link> better(time_point now) const;

  /// Says which transport it uses, and why no better one.
  std::string describe_fallback() const;

  bool is_open() const { return stage_ == stage::open; }
  bool is_waiting() const { return stage_ == stage::waiting; }
  /// Why it last backed off. Nothing once a channel has opened since.
  const std::optional<error>& failure() const { return failure_; }

  /// Of the current attempt, or else of the next.
  const std::string& address() const { return settings_.addresses[address_]; }
  const std::string& transport() const { return settings_.transports[transport_]; }
  std::size_t transport_index() const { return transport_; }
  /// Why each better transport is not used.
  const std::vector<error>& passed_over() const { return passed_over_; }

private:
  enum class stage { waiting, asking, opening, open };

  void pass_over_transport(const error& reason, time_point now);
  void pass_over_address(const error& reason, time_point now);
  void back_off(error reason, time_point now);
  void rewind();

  settings settings_;
  stage stage_ = stage::waiting;
  time_point due_;
  std::uint64_t attempts_ = 0;
  std::size_t address_ = 0;
  std::size_t transport_ = 0;
  std::vector<error> passed_over_;
  std::vector<error> failed_addresses_;
  std::optional<error> failure_;
  /// While it looks for a better transport: how many count as better, and the waits between rounds.
  std::size_t better_transports_ = 0;
  backoff search_{std::chrono::seconds{2}, std::chrono::seconds{30}};
};

} // namespace towpath
